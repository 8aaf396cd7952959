// Uses the C++ interface that the docs of 0.2.0 show. It only has to compile.
#include <loadquant.hpp>
#include <loadquant_dlpack.hpp>

std::string use(void *data, const DLTensor &tensor) try {
    const std::string options = R"({"format": "nvfp4"})";
    loadquant::Context context;
    loadquant::Entry entry = loadquant::from_dlpack("b.weight", tensor);
    entry.flags = LQ_ENTRY_OVERWRITE;
    loadquant::Table table({{"a.weight", LQ_DTYPE_BF16, {64, 64}, data, 8192}, entry});
    table.set_metadata("key", "value");

    loadquant::Hooks hooks;
    hooks.progress = [](const lq_progress &) {};
    hooks.allocate = [&](lq_entry &) { return data; };
    hooks.release = [](const lq_entry &) {};
    hooks.stream = [](uint32_t) -> void * { return nullptr; };
    hooks.reduce_amax = [](const char *, uint32_t, float *, size_t) {};

    const loadquant::Plan plan = context.plan(table, options);
    for (loadquant::Step &step : plan.steps()) {
        for (loadquant::Entry &input : step.inputs) input.data = table.at(input.name).data;
        for (loadquant::Entry &output : step.outputs) output.data = data;
        context.run_step(plan, step, hooks);
    }
    if (context.quantize(table, options, hooks).converted() != table.entries().size()) return plan.report().text();
    const lq_entry result = table.at("a.weight");
    const DLTensor view = loadquant::to_dlpack(result);

    lq_encoding encoding{};
    std::vector<lq_buffer> parts = loadquant::encode_sizes(encoding);
    parts[LQ_PART_CODES].data = view.data;
    loadquant::encode(encoding, data, parts);

    return context.plan_file("in", options).json() + context.convert_file("in", "out", options, hooks).json() +
           loadquant::inspect_file("out", "in").json() + loadquant::model_files("in").json() +
           loadquant::gguf_contents("in").json() + loadquant::probe().json() + loadquant::recipes().json() +
           loadquant::version() + table.metadata().at("key");
} catch (const loadquant::Error &error) {
    return error.what() + std::to_string(error.code()) + error.tensor();
}
