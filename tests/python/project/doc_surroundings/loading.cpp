#include <cstdint>
#include <string>
#include <vector>

static int uploaded = 0;

static void upload(const std::string &name, int32_t ggml_type, const std::vector<int64_t> &shape, const void *data) {
    const int32_t q4_k = 12;
    uploaded += name == "a.weight" && ggml_type == q4_k && shape == std::vector<int64_t>{8, 256} && data;
}

int main() {
    /* FRAGMENT: Table::open("model.safetensors") */
    return uploaded != 1;
}
