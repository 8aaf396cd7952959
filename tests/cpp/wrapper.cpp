// loadquant.hpp and its DLPack header. The argument is an empty folder.
#include <filesystem>
#include <fstream>
#include <loadquant_dlpack.hpp>
#include <type_traits>

#include "../c/support.h"

using namespace loadquant;
using Bytes = std::vector<char>;

static_assert(!std::is_copy_constructible_v<Table> && std::is_nothrow_move_constructible_v<Table>);

struct Stop {};

template <class Exception, class Action> static Exception thrown_by(Action action) {
    try {
        action();
    } catch (const Exception &exception) {
        return exception;
    }
    fail(__FILE__, __LINE__, "nothing was thrown by", __PRETTY_FUNCTION__);
    abort();
}

static bool holds(const std::string &text, const char *part) { return text.find(part) != std::string::npos; }

// Three weights from malloc.
static std::vector<Entry> new_weights() {
    static const int64_t SHAPE[] = {64, 256};
    std::vector<Entry> entries;
    for (const char *name : {"a.weight", "b.weight", "c.weight"}) entries.push_back(Entry::of(new_weight(name, SHAPE)));
    return entries;
}

static void errors_carry_code_and_tensor(const Context &context, const std::vector<Entry> &weights) {
    Entry wrong = weights[0];
    wrong.byte_len--;
    Error error = thrown_by<Error>([&] { Table({wrong}); });
    CHECK(error.code() == LQ_ERROR_INVALID_TENSOR && error.tensor() == "a.weight" && holds(error.what(), "a.weight"));
    wrong.strides = {1};
    error = thrown_by<Error>([&] { wrong.view(); });
    CHECK(error.code() == LQ_ERROR_INVALID_TENSOR && error.tensor() == "a.weight");

    Table table(weights);
    error = thrown_by<Error>([&] { context.quantize(table, R"({"fromat": "fp8"})"); });
    CHECK(error.code() == LQ_ERROR_INVALID_OPTIONS && error.tensor().empty() && holds(error.what(), "fromat"));
    CHECK(!table.find("z") && thrown_by<Error>([&] { table.at("z"); }).tensor() == "z");
    Hooks hooks;
    hooks.allocate = [](lq_entry &) { return nullptr; };
    CHECK(thrown_by<Error>([&] { context.quantize(table, MXFP8, hooks); }).code() == LQ_ERROR_OUT_OF_MEMORY);
}

static void steps_match_the_table(const Context &context, const std::vector<Entry> &weights) {
    Table table(weights);
    table.set_metadata("kept", "yes");
    table.set_metadata("dropped", "yes");
    table.set_metadata("dropped", std::nullopt);
    CHECK(table.metadata().at("kept") == "yes" && table.metadata().size() == 1);
    const Plan plan = context.plan(table, MXFP8);
    CHECK(plan.report().converted() == 3 && context.quantize(table, MXFP8).converted() == 3);

    size_t written = 0;
    for (Step &step : plan.steps()) {
        const Entry &weight = weights.at(step.index);
        CHECK(step.name == weight.name && step.removed == std::vector{weight.name} && step.inputs.size() == 1);
        step.inputs[0].data = weight.data;
        std::vector<Bytes> buffers;
        for (Entry &output : step.outputs) output.data = buffers.emplace_back(output.byte_len).data();
        Hooks hooks;
        hooks.progress = [](const lq_progress &) { throw Stop(); };
        thrown_by<Stop>([&] { context.run_step(plan, step, hooks); });
        context.run_step(plan, step);
        for (const Entry &output : step.outputs) {
            const lq_entry view = output.view();
            check_same_entry(&view, table.find(output.name));
            written++;
        }
    }
    CHECK(written == table.entries().size());
}

static void a_revised_plan_leaves_out_an_inaccurate_layer(const Context &context, std::vector<Entry> weights) {
    const auto *source = static_cast<const uint16_t *>(weights[0].data);
    std::vector<uint16_t> with_outlier(source, source + 64 * 256);
    with_outlier[5] = 0x4f00;  // 2^31 in BF16
    weights[0].data = with_outlier.data();
    const Plan plan = context.plan(Table(weights), R"({"recipe": "all-linear", "format": "fp8"})");
    Step step = plan.steps().at(0);
    step.inputs[0].data = with_outlier.data();
    std::vector<Bytes> buffers;
    for (Entry &output : step.outputs) output.data = buffers.emplace_back(output.byte_len).data();
    CHECK(thrown_by<Error>([&] { context.run_step(plan, step); }).code() == LQ_ERROR_INACCURATE);
    const std::vector<Step> left = context.revise(plan).steps();
    CHECK(left.size() == 2 && left[0].name == "b.weight");
}

// The hooks really allocate and free, so the sanitizer sees a release that is missed or repeated.
static void an_exception_cancels(const Context &context, const std::string &culprit, int at_call, size_t converted) {
    const char *options = R"({"recipe": "all-linear", "format": "nvfp4"})";
    Table table(new_weights());
    int calls = 0;
    auto visit = [&](const char *hook) {
        if (hook == culprit && ++calls == at_call) throw Stop();
    };
    Hooks hooks;
    hooks.progress = [&](const lq_progress &) { visit("progress"); };
    hooks.allocate = [&](lq_entry &entry) { return visit("allocate"), malloc(entry.byte_len); };
    hooks.release = [&](const lq_entry &entry) { free(entry.data), visit("release"); };
    hooks.reduce_amax = [&](const char *, uint32_t, float *, size_t) { visit("reduce_amax"); };
    thrown_by<Stop>([&] { context.quantize(table, options, hooks); });
    CHECK(whole_layers(table.get()) == converted);
    CHECK(context.quantize(table, options, hooks).converted() == 3 - converted);
    for (const lq_entry &entry : table.entries()) free(entry.data);
}

static void files(const Context &context, const Entry &weight, const std::string &folder) {
    const std::string input = folder + "/in.safetensors", output = folder + "/out.safetensors";
    const std::string header = R"({"a.weight": {"dtype": "BF16", "shape": [64, 256], "data_offsets": [0, 32768]}})";
    const uint64_t header_len = header.size();
    (std::ofstream(input, std::ios::binary).write(reinterpret_cast<const char *>(&header_len), 8) << header)
        .write(static_cast<const char *>(weight.data), 32768);

    CHECK(context.plan_file(input, MXFP8).converted() == 1);
    Hooks hooks;
    hooks.progress = [](const lq_progress &) { throw Stop(); };
    thrown_by<Stop>([&] { context.convert_file(input, output, MXFP8, hooks); });
    CHECK(!std::filesystem::exists(output));
    CHECK(holds(thrown_by<Error>([&] { inspect_file(output); }).what(), "out.safetensors"));
    CHECK(context.convert_file(input, output, MXFP8).converted() == 1);
    CHECK(holds(inspect_file(output).text(), "mxfp8"));
    CHECK(inspect_file(output, input).json() != inspect_file(output).json());

    CHECK(context.convert_file(input, folder + "/out.gguf", R"({"recipe": "all-linear"})").converted() == 1);
    CHECK(holds(gguf_contents(folder + "/out.gguf").json(), "q8_0"));
}

static void one_matrix_is_encoded_alone(const Entry &weight) {
    lq_encoding encoding{};
    encoding.format = "q8_0";
    encoding.dtype = LQ_DTYPE_BF16;
    encoding.rows = 64;
    encoding.width = 256;
    std::vector<lq_buffer> parts = encode_sizes(encoding);
    Bytes blocks(parts[LQ_PART_CODES].byte_len);
    CHECK(blocks.size() == 64 * 256 / 32 * 34);
    CHECK(thrown_by<Error>([&] { encode(encoding, weight.data, parts); }).code() == LQ_ERROR_INVALID_ARGUMENT);
    parts[LQ_PART_CODES].data = blocks.data();
    encode(encoding, weight.data, parts);
    std::vector<uint16_t> values(64 * 256);
    decode(encoding, parts, values.data());
    // The magnitudes span a factor of 16, so half a step of q8_0 is up to 17 units in BF16's last place.
    const auto *source = static_cast<const uint16_t *>(weight.data);
    for (size_t i = 0; i < values.size(); i++) CHECK(abs(values[i] - source[i]) <= 17);
}

static void dlpack_views_quantize_like_copies(const Context &context, const Entry &weight) {
    // The weight, stored transposed and with its rows reversed.
    std::vector<uint16_t> stored(64 * 256);
    for (size_t i = 0; i < stored.size(); i++)
        stored[i % 256 * 64 + 63 - i / 256] = static_cast<const uint16_t *>(weight.data)[i];
    int64_t shape[] = {64, 256}, strides[] = {-1, 64}, row_major[] = {256, 1};
    DLTensor tensor{stored.data(), {kDLCPU, 0}, 2, {kDLBfloat, 16, 1}, shape, strides, 2 * 63};
    Table table({from_dlpack("a.weight", tensor)}), expected({weight});
    CHECK(table.at("a.weight").byte_len == weight.byte_len && to_dlpack(table.at("a.weight")).strides[0] == -1);
    CHECK(context.quantize(table, MXFP8).converted() == 1 && context.quantize(expected, MXFP8).converted() == 1);
    check_same_table(table.get(), expected.get());
    const DLTensor codes = to_dlpack(table.at("a.weight"));
    CHECK(codes.data == table.at("a.weight").data && codes.ndim == 2 && codes.shape[1] == 256);
    CHECK(codes.dtype.bits == 8 && codes.device.device_type == kDLCPU);

    tensor.strides = row_major;
    CHECK(from_dlpack("t", tensor).strides.empty());
    tensor.dtype = {17, 4, 2};
    CHECK(from_dlpack("t", tensor).shape[1] == 512 && from_dlpack("t", tensor).byte_len == 64 * 256);
    tensor.device = {kDLCUDA, 3};
    const Entry on_gpu = from_dlpack("t", tensor);
    CHECK(on_gpu.device == LQ_DEVICE_CUDA && to_dlpack(on_gpu.view()).device.device_id == 3);

    auto refusal = [&](auto change) {
        DLTensor changed = tensor;
        change(changed);
        const Error error = thrown_by<Error>([&] { from_dlpack("a.weight", changed); });
        CHECK(error.tensor() == "a.weight" && holds(error.what(), "a.weight"));
        return error.code();
    };
    int64_t huge[] = {INT64_MAX, 256}, negative[] = {-1, 256};
    CHECK(refusal([](DLTensor &t) { t.device.device_type = kDLVulkan; }) == LQ_ERROR_UNSUPPORTED);
    CHECK(refusal([](DLTensor &t) { t.dtype = {kDLFloat, 32, 4}; }) == LQ_ERROR_UNSUPPORTED);
    CHECK(refusal([&](DLTensor &t) { t.strides = strides; }) == LQ_ERROR_UNSUPPORTED);
    CHECK(refusal([&](DLTensor &t) { t.shape = huge; }) == LQ_ERROR_INVALID_TENSOR);
    CHECK(refusal([&](DLTensor &t) { t.shape = negative; }) == LQ_ERROR_INVALID_TENSOR);
}

// The library checks each byte length, and so each type's width.
static void every_dtype_survives_dlpack() {
    auto code_of = [](lq_dtype dtype) {
        const Entry entry{"t", dtype, {3, 8}};
        const DLTensor tensor = to_dlpack(entry.view());
        CHECK(Table({from_dlpack("t", tensor)}).at("t").dtype == dtype);
        return tensor.dtype.code;
    };
    for (lq_dtype dtype = LQ_DTYPE_BF16; dtype <= LQ_DTYPE_F8_E5M2FNUZ; dtype++) code_of(dtype);
#ifdef DLPACK_MAJOR_VERSION
    CHECK(code_of(LQ_DTYPE_BOOL) == kDLBool && code_of(LQ_DTYPE_F8_E8M0) == kDLFloat8_e8m0fnu);
    CHECK(code_of(LQ_DTYPE_F8_E4M3) == kDLFloat8_e4m3fn && code_of(LQ_DTYPE_F8_E4M3FNUZ) == kDLFloat8_e4m3fnuz);
    CHECK(code_of(LQ_DTYPE_F8_E5M2) == kDLFloat8_e5m2 && code_of(LQ_DTYPE_F8_E5M2FNUZ) == kDLFloat8_e5m2fnuz);
    CHECK(code_of(LQ_DTYPE_F6_E2M3) == kDLFloat6_e2m3fn && code_of(LQ_DTYPE_F6_E3M2) == kDLFloat6_e3m2fn);
    CHECK(code_of(LQ_DTYPE_F4) == kDLFloat4_e2m1fn);
#endif
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    const Context context;
    const std::vector<Entry> weights = new_weights();
    errors_carry_code_and_tensor(context, weights);
    steps_match_the_table(context, weights);
    a_revised_plan_leaves_out_an_inaccurate_layer(context, weights);
    an_exception_cancels(context, "progress", 1, 0);
    an_exception_cancels(context, "allocate", 2, 0);
    an_exception_cancels(context, "reduce_amax", 2, 1);
    an_exception_cancels(context, "release", 1, 1);
    an_exception_cancels(context, "release", 3, 3);
    files(context, weights[0], argv[1]);
    one_matrix_is_encoded_alone(weights[0]);
    dlpack_views_quantize_like_copies(context, weights[0]);
    every_dtype_survives_dlpack();
    CHECK(holds(probe().json(), "gpus") && holds(recipes().json(), "flux1") && !holds(recipes("t5").json(), "flux1"));
    CHECK(holds(formats().json(), "nvfp4"));
    for (const Entry &weight : weights) free(const_cast<void *>(weight.data));
    puts(version().c_str());
}
