// Opens a safetensors or GGUF model, quantizes it into ggml's blocks, and runs ggml's matmul on them. For each converted
// weight, it prints the relative error of the result against the same matmul in F32.
#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <loadquant.hpp>
#include <random>

constexpr int64_t TOKENS = 4;

// ggml lists the width first. It multiplies straight from `data`, with no copy.
static ggml_tensor *borrow(ggml_context *arena, int32_t type, int64_t rows, int64_t width, const void *data) {
    ggml_set_no_alloc(arena, true);
    ggml_tensor *tensor = ggml_new_tensor_2d(arena, static_cast<ggml_type>(type), width, rows);
    ggml_set_no_alloc(arena, false);
    tensor->data = const_cast<void *>(data);
    return tensor;
}

static double product_error(const loadquant::Weight &source, const loadquant::Weight &result) {
    const int64_t rows = result.shape[0], width = result.shape[1];
    const size_t floats = rows * width + 4 * TOKENS * (rows + width);
    const ggml_context_ptr owner(ggml_init({floats * sizeof(float) + (1 << 20), nullptr, false}));
    ggml_context *arena = owner.get();

    ggml_tensor *input = ggml_new_tensor_2d(arena, GGML_TYPE_F32, width, TOKENS);
    std::mt19937 random(0);
    std::normal_distribution<float> normal;
    std::generate_n(ggml_get_data_f32(input), width * TOKENS, [&] { return normal(random); });

    ggml_tensor *product = ggml_mul_mat(arena, borrow(arena, result.ggml_type, rows, width, result.codes().data), input);
    // ggml's NVFP4 blocks have no tensor scale, so it multiplies the product.
    if (const void *scale = result.parts[LQ_PART_TENSOR_SCALE].data)
        product = ggml_mul(arena, product, borrow(arena, GGML_TYPE_F32, 1, 1, scale));

    ggml_tensor *original = borrow(arena, source.ggml_type, rows, width, source.codes().data);
    ggml_tensor *exact = ggml_mul_mat(arena, ggml_cast(arena, original, GGML_TYPE_F32), input);

    ggml_cgraph *graph = ggml_new_graph(arena);
    ggml_build_forward_expand(graph, product);
    ggml_build_forward_expand(graph, exact);
    if (ggml_graph_compute_with_ctx(arena, graph, 1) != GGML_STATUS_SUCCESS)
        throw std::runtime_error(source.name + ": ggml failed to multiply");

    double noise = 0, signal = 0;
    for (int64_t i = 0; i < rows * TOKENS; i++) {
        const double expected = ggml_get_data_f32(exact)[i], difference = ggml_get_data_f32(product)[i] - expected;
        noise += difference * difference;
        signal += expected * expected;
    }
    return std::sqrt(noise / signal);
}

int main(int argc, char **argv) try {
    if (argc != 3) {
        std::cerr << "usage: ggml_products MODEL FORMAT, such as q4_k or nvfp4\n";
        return 2;
    }
    // An engine needs only one table. The second keeps the original weights for the comparison.
    loadquant::Table table = loadquant::Table::open(argv[1]);
    const loadquant::Table originals = loadquant::Table::open(argv[1]);
    const std::string options = R"({"dialect": "ggml", "target": "none", "format": ")" + std::string(argv[2]) + "\"}";
    std::cerr << loadquant::Context().quantize(table, options).text() << '\n';

    for (const loadquant::Weight &source : originals.weights()) {
        const loadquant::Weight result = table.weight(source.name);
        if (result.format != source.format && result.shape.size() == 2)
            std::cout << source.name << ' ' << product_error(source, result) << '\n';
    }
} catch (const std::exception &error) {
    std::cerr << "ggml_products: " << error.what() << '\n';
    return 1;
}
