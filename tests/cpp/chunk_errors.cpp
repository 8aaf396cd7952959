// Prints the status of quantize_chunk for sound values in three types, and then for a NaN in three.
#include <iostream>

#include "quantize_chunk.hpp"

static lq_status status_of(ggml_type type, float last_value) {
    std::vector<float> values(256, 0.5f);
    values.back() = last_value;
    std::vector<char> blocks(ggml_row_size(type, 256));
    try {
        quantize_chunk(type, values.data(), blocks.data(), 0, 1, 256, nullptr);
        return LQ_OK;
    } catch (const loadquant::Error &error) {
        return error.code();
    }
}

int main() {
    for (ggml_type type : {GGML_TYPE_Q4_K, GGML_TYPE_Q3_K, GGML_TYPE_NVFP4}) std::cout << status_of(type, 1) << '\n';
    for (ggml_type type : {GGML_TYPE_Q8_0, GGML_TYPE_Q4_K, GGML_TYPE_Q3_K}) std::cout << status_of(type, NAN) << '\n';
}
