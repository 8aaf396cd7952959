// Encodes one matrix with ggml and with loadquant, two halves on two threads, and prints each type's two errors.
#include <cmath>
#include <iostream>
#include <random>
#include <thread>
#include <vector>

#include "quantize_chunk.hpp"

constexpr int64_t ROWS = 64, WIDTH = 1024;

static double error_of(decltype(ggml_quantize_chunk) quantize, ggml_type type, const std::vector<float> &weight) {
    std::vector<char> blocks(ROWS * ggml_row_size(type, WIDTH));
    std::thread first(quantize, type, weight.data(), blocks.data(), 0, ROWS / 2, WIDTH, nullptr);
    quantize(type, weight.data(), blocks.data(), ROWS / 2 * WIDTH, ROWS / 2, WIDTH, nullptr);
    first.join();

    std::vector<float> decoded(weight.size());
    ggml_get_type_traits(type)->to_float(blocks.data(), decoded.data(), ROWS * WIDTH);
    double noise = 0, signal = 0;
    for (size_t i = 0; i < weight.size(); i++) {
        noise += std::pow(decoded[i] - weight[i], 2);
        signal += std::pow(weight[i], 2);
    }
    return std::sqrt(noise / signal);
}

int main() {
    std::mt19937 random(0);
    std::normal_distribution<float> normal(0, 0.02f);
    std::vector<float> weight(ROWS * WIDTH);
    for (float &value : weight) value = normal(random);
    for (ggml_type type : {GGML_TYPE_Q8_0, GGML_TYPE_Q6_K, GGML_TYPE_Q5_K, GGML_TYPE_Q4_K, GGML_TYPE_Q4_0, GGML_TYPE_Q3_K})
        std::cout << ggml_type_name(type) << ' ' << error_of(ggml_quantize_chunk, type, weight) << ' '
                  << error_of(quantize_chunk, type, weight) << '\n';
}
