#include <cstdint>
#include <vector>

static uint64_t remaining = 1;

static void show(uint64_t done, uint64_t total) { remaining = total - done; }

int main() {
    std::vector<uint16_t> values(4096 * 1024, 0x3c00);
    void *data = values.data();
    size_t byte_len = 2 * values.size();
    /* FRAGMENT: table.at("blocks.0.up.weight") */
    // ggml's NVFP4 has 36 bytes for 64 values.
    return remaining != 0 || blocks.byte_len != values.size() / 64 * 36;
}
