// Quantizes a checkpoint into ggml's blocks, and runs ggml's matmul on them. For each converted weight, it prints the
// relative error of the result against the same matmul in F32.
#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <random>

#include "checkpoint.hpp"

constexpr int64_t TOKENS = 4;

// ggml lists the width first. It multiplies straight from `data`, with no copy.
static ggml_tensor *borrow(ggml_context *arena, ggml_type type, int64_t rows, int64_t width, const void *data) {
    ggml_set_no_alloc(arena, true);
    ggml_tensor *tensor = ggml_new_tensor_2d(arena, type, width, rows);
    ggml_set_no_alloc(arena, false);
    tensor->data = const_cast<void *>(data);
    return tensor;
}

static double product_error(const loadquant::Entry &source, const loadquant::Table &table, ggml_type type) {
    const int64_t rows = source.shape[0], width = source.shape[1];
    const size_t floats = rows * width + 4 * TOKENS * (rows + width);
    const ggml_context_ptr owner(ggml_init({floats * sizeof(float) + (1 << 20), nullptr, false}));
    ggml_context *arena = owner.get();

    ggml_tensor *input = ggml_new_tensor_2d(arena, GGML_TYPE_F32, width, TOKENS);
    std::mt19937 random(0);
    std::normal_distribution<float> normal;
    std::generate_n(ggml_get_data_f32(input), width * TOKENS, [&] { return normal(random); });

    const lq_entry blocks = table.at(source.name);
    ggml_tensor *weight = borrow(arena, type, rows, width, blocks.data);
    if (ggml_nbytes(weight) != blocks.byte_len) throw std::runtime_error(source.name + ": ggml expects another size");
    ggml_tensor *product = ggml_mul_mat(arena, weight, input);
    if (type == GGML_TYPE_NVFP4) {
        // ggml's NVFP4 blocks have no tensor scale, so it multiplies the product.
        const lq_entry scale = table.at(source.name.substr(0, source.name.rfind('.')) + ".scale");
        product = ggml_mul(arena, product, borrow(arena, GGML_TYPE_F32, 1, 1, scale.data));
    }

    const std::map<lq_dtype, ggml_type> float_types = {
        {LQ_DTYPE_BF16, GGML_TYPE_BF16}, {LQ_DTYPE_F16, GGML_TYPE_F16}, {LQ_DTYPE_F32, GGML_TYPE_F32}};
    ggml_tensor *original = borrow(arena, float_types.at(source.dtype), rows, width, source.data);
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
    const std::string format = argc == 3 ? argv[2] : "";
    if (format != "nvfp4" && format != "mxfp4") {
        std::cerr << "usage: ggml_products MODEL.safetensors nvfp4|mxfp4\n";
        return 2;
    }
    const Checkpoint checkpoint(argv[1]);
    loadquant::Table table(checkpoint.entries);
    for (const auto &[key, value] : checkpoint.metadata) table.set_metadata(key, value);

    const nlohmann::json options = {{"dialect", "ggml"}, {"format", format}, {"target", "none"}};
    std::cerr << loadquant::Context().quantize(table, options.dump()).text() << '\n';

    const ggml_type type = format == "nvfp4" ? GGML_TYPE_NVFP4 : GGML_TYPE_MXFP4;
    for (const loadquant::Entry &source : checkpoint.entries)
        if (table.at(source.name).dtype == LQ_DTYPE_U8)
            std::cout << source.name << ' ' << product_error(source, table, type) << '\n';
} catch (const std::exception &error) {
    std::cerr << "ggml_products: " << error.what() << '\n';
    return 1;
}
