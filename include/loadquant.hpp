// loadquant for C++17: owning handles, exceptions, and lambdas for hooks, over loadquant.h.
// SPDX-License-Identifier: MIT OR Apache-2.0
//
// loadquant.h describes the options, and the contract of the call behind each function here.
// Handles are move-only. One that was moved from may only be assigned to or destroyed.

#ifndef LOADQUANT_HPP
#define LOADQUANT_HPP

#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "loadquant.h"

namespace loadquant {

/// Thrown for every failure. An exception from a hook is rethrown unchanged instead.
class Error : public std::runtime_error {
public:
    Error(lq_status code, const std::string &message, std::string tensor = {})
        : std::runtime_error(message), code_(code), tensor_(std::move(tensor)) {}

    /// One of the `LQ_ERROR_` numbers.
    lq_status code() const noexcept { return code_; }
    /// The tensor at fault, or an empty string.
    const std::string &tensor() const noexcept { return tensor_; }

private:
    lq_status code_;
    std::string tensor_;
};

/// An `lq_entry` that owns its name, shape and strides. It borrows its data.
struct Entry {
    std::string name;
    lq_dtype dtype = 0;
    std::vector<int64_t> shape;
    /// Only read, unless this is an output or has `LQ_ENTRY_OVERWRITE`.
    const void *data = nullptr;
    uint64_t byte_len = 0;
    /// In elements; empty for row-major order.
    std::vector<int64_t> strides = {};
    uint32_t device = LQ_DEVICE_CPU;
    uint32_t ordinal = 0;
    uint64_t flags = 0;
    void *owner = nullptr;

    /// Copies a description out of a table or a step.
    static Entry of(const lq_entry &entry) {
        auto sizes = [&](const int64_t *list) { return std::vector<int64_t>(list, list + (list ? entry.ndim : 0)); };
        return {entry.name,           entry.dtype,  sizes(entry.shape), entry.data,  entry.byte_len,
                sizes(entry.strides), entry.device, entry.ordinal,      entry.flags, entry.owner};
    }

    /// The C form, which points into this object.
    lq_entry view() const & {
        if (!strides.empty() && strides.size() != shape.size())
            throw Error(LQ_ERROR_INVALID_TENSOR, "tensor '" + name + "': it needs one stride per dimension", name);
        return {name.c_str(), const_cast<void *>(data), byte_len, shape.data(),
                strides.empty() ? nullptr : strides.data(), static_cast<uint32_t>(shape.size()),
                dtype, device, ordinal, flags, owner};
    }
    lq_entry view() const && = delete;
};

/// The callbacks of `lq_hooks`, all optional. To fail or cancel, throw: the work stops as soon as it safely can, and
/// the call rethrows the first exception. `release` is still called for everything that is removed from the table.
struct Hooks {
    std::function<void(const lq_progress &)> progress;
    /// Returns `entry.byte_len` bytes on the entry's device, or null if there are none. It may set `entry.owner`.
    std::function<void *(lq_entry &entry)> allocate;
    std::function<void(const lq_entry &)> release;
    std::function<void *(uint32_t ordinal)> stream;
    std::function<void(const char *name, uint32_t scope, float *amax, size_t count)> reduce_amax;
};

namespace detail {

struct Free {
    void operator()(lq_context *context) const noexcept { lq_context_free(context); }
    void operator()(lq_error *error) const noexcept { lq_error_free(error); }
    void operator()(lq_plan *plan) const noexcept { lq_plan_free(plan); }
    void operator()(lq_report *report) const noexcept { lq_report_free(report); }
    void operator()(lq_table *table) const noexcept { lq_table_free(table); }
};

template <class T> using Handle = std::unique_ptr<T, Free>;

/// Calls a C function whose last parameter is the error.
template <class Function, class... Arguments> void call(Function function, Arguments... arguments) {
    lq_error *raw = nullptr;
    const lq_status status = function(arguments..., &raw);
    const Handle<lq_error> error(raw);
    if (status == LQ_OK) return;
    const char *tensor = lq_error_tensor(raw);
    throw Error(status, lq_error_message(raw), tensor ? tensor : "");
}

/// Calls a C function whose last two parameters are its result and the error.
template <class T, class Function, class... Arguments> Handle<T> make(Function function, Arguments... arguments) {
    T *result = nullptr;
    call(function, arguments..., &result);
    return Handle<T>(result);
}

inline std::vector<lq_entry> views(const std::vector<Entry> &entries) {
    std::vector<lq_entry> result;
    result.reserve(entries.size());
    for (const Entry &entry : entries) result.push_back(entry.view());
    return result;
}

/// Keeps the hooks' exceptions from unwinding through the library.
class Bridge {
public:
    /// Runs `action` with the C form of `hooks`.
    template <class Action> static void run(const Hooks &hooks, Action action) {
        Bridge bridge(hooks);
        lq_hooks raw{};
        raw.struct_size = sizeof raw;
        raw.user = &bridge;
        // `progress` is always set, because exceptions from `release` and `stream` can only cancel the call through it.
        raw.progress = progress;
        if (hooks.allocate) raw.allocate = allocate;
        if (hooks.release) raw.release = release;
        if (hooks.stream) raw.stream = stream;
        if (hooks.reduce_amax) raw.reduce_amax = reduce_amax;
        try {
            action(&raw);
        } catch (const Error &) {
            if (!bridge.thrown_) throw;
        }
        if (bridge.thrown_) std::rethrow_exception(bridge.thrown_);
    }

private:
    explicit Bridge(const Hooks &hooks) : hooks_(hooks) {}

    /// Returns nonzero if this hook or an earlier one threw.
    template <class Hook> static int32_t guard(void *user, Hook hook) noexcept {
        Bridge &bridge = *static_cast<Bridge *>(user);
        try {
            hook(bridge.hooks_);
        } catch (...) {
            if (!bridge.thrown_) bridge.thrown_ = std::current_exception();
        }
        return bridge.thrown_ ? 1 : 0;
    }

    template <class Hook> static int32_t unless_cancelled(void *user, Hook hook) noexcept {
        return static_cast<Bridge *>(user)->thrown_ ? 1 : guard(user, hook);
    }

    static int32_t progress(void *user, const lq_progress *state) noexcept {
        return unless_cancelled(user, [&](const Hooks &hooks) {
            if (hooks.progress) hooks.progress(*state);
        });
    }

    static int32_t allocate(void *user, lq_entry *entry) noexcept {
        return unless_cancelled(user, [&](const Hooks &hooks) { entry->data = hooks.allocate(*entry); }) ||
               (!entry->data && entry->byte_len > 0);
    }

    static void release(void *user, const lq_entry *entry) noexcept {
        guard(user, [&](const Hooks &hooks) { hooks.release(*entry); });
    }

    static void *stream(void *user, uint32_t ordinal) noexcept {
        void *result = nullptr;
        guard(user, [&](const Hooks &hooks) { result = hooks.stream(ordinal); });
        return result;
    }

    static int32_t reduce_amax(void *user, const char *name, uint32_t scope, float *amax, size_t count) noexcept {
        return unless_cancelled(user, [&](const Hooks &hooks) { hooks.reduce_amax(name, scope, amax, count); });
    }

    const Hooks &hooks_;
    std::exception_ptr thrown_;
};

/// Calls a C function whose last three parameters are the hooks, the report and the error.
template <class Function, class... Arguments>
Handle<lq_report> report_with_hooks(const Hooks &hooks, Function function, Arguments... arguments) {
    Handle<lq_report> report;
    Bridge::run(hooks, [&](const lq_hooks *raw) { report = make<lq_report>(function, arguments..., raw); });
    return report;
}

}  // namespace detail

/// The result of a call, as text for people and as JSON for programs.
class Report {
public:
    explicit Report(detail::Handle<lq_report> handle) noexcept : handle_(std::move(handle)) {}

    std::string text() const { return lq_report_text(get()); }
    std::string details() const { return lq_report_details(get()); }
    std::string json() const { return lq_report_json(get()); }
    /// The number of layers that were, or would be, converted.
    size_t converted() const noexcept { return lq_report_converted(get()); }
    const lq_report *get() const noexcept { return handle_.get(); }

private:
    detail::Handle<lq_report> handle_;
};

/// A copy of an `lq_weight`: one of the model's tensors, with its format and the entries that store it.
struct Weight {
    std::string name;
    /// Each is empty where `lq_weight` has null.
    std::string format, dialect;
    /// A few words on how it is stored, for messages.
    std::string layout;
    /// The shape of the decoded values.
    std::vector<int64_t> shape;
    /// The `ggml_type` of the codes, or -1.
    int32_t ggml_type = -1;
    /// By their `LQ_PART_` numbers. A part that it does not have is empty, with null data.
    std::vector<Entry> parts;

    static Weight of(const lq_weight &weight) {
        auto text = [](const char *given) { return std::string(given ? given : ""); };
        Weight result{weight.name,   text(weight.format), text(weight.dialect),
                      weight.layout, {weight.shape, weight.shape + weight.ndim},
                      weight.ggml_type, std::vector<Entry>(weight.part_count)};
        for (size_t part = 0; part < weight.part_count; part++)
            if (weight.parts[part]) result.parts[part] = Entry::of(*weight.parts[part]);
        return result;
    }

    /// The quantized codes, or the values themselves.
    const Entry &codes() const { return parts.at(LQ_PART_CODES); }
};

/// A state dict. It copies names and shapes, and borrows data. Its entries are valid until it changes.
class Table {
public:
    explicit Table(const std::vector<Entry> &entries) : Table(detail::views(entries).data(), entries.size()) {}
    Table(const lq_entry *entries, size_t count) : handle_(detail::make<lq_table>(lq_table_new, entries, count)) {}

    /// Maps a safetensors or GGUF file, any shard or part of a model, a shard index, or a folder. The path is UTF-8.
    static Table open(const std::string &input) { return Table(detail::make<lq_table>(lq_table_open, input.c_str())); }

    size_t size() const noexcept { return lq_table_count(get()); }

    std::vector<lq_entry> entries() const {
        std::vector<lq_entry> result(size());
        for (size_t index = 0; index < result.size(); index++) result[index] = *lq_table_entry(get(), index);
        return result;
    }

    /// The entry called `name`, or null.
    const lq_entry *find(const std::string &name) const noexcept { return lq_table_find(get(), name.c_str()); }

    /// The entry called `name`, or an `Error`.
    lq_entry at(const std::string &name) const {
        if (const lq_entry *entry = find(name)) return *entry;
        throw Error(LQ_ERROR_INVALID_ARGUMENT, "tensor '" + name + "': it is not in the table", name);
    }

    /// The entries grouped into the model's weights. Their data is valid until the table changes.
    std::vector<Weight> weights() const {
        std::vector<Weight> result;
        for (const lq_weight *next = nullptr;; result.push_back(Weight::of(*next))) {
            detail::call(lq_table_weight, get(), result.size(), &next);
            if (!next) return result;
        }
    }

    /// The weight called `name`, or an `Error`.
    Weight weight(const std::string &name) const {
        const lq_weight *found = nullptr;
        detail::call(lq_table_find_weight, get(), name.c_str(), &found);
        if (found) return Weight::of(*found);
        throw Error(LQ_ERROR_INVALID_ARGUMENT, "tensor '" + name + "': the table has no such weight", name);
    }

    /// Sets one key, or deletes it with `std::nullopt`. Pass in all of your file's metadata before you plan.
    void set_metadata(const std::string &key, const std::optional<std::string> &value) {
        detail::call(lq_table_set_metadata, get(), key.c_str(), value ? value->c_str() : nullptr);
    }

    std::map<std::string, std::string> metadata() const {
        std::map<std::string, std::string> result;
        for (size_t index = 0;; index++) {
            const lq_pair pair = lq_table_metadata(get(), index);
            if (!pair.key) return result;
            result.emplace(pair.key, pair.value);
        }
    }

    lq_table *get() noexcept { return handle_.get(); }
    const lq_table *get() const noexcept { return handle_.get(); }

private:
    // A template, so that `Table({})` still means an empty list of entries.
    template <class Raw> explicit Table(detail::Handle<Raw> handle) noexcept : handle_(std::move(handle)) {}

    detail::Handle<lq_table> handle_;
};

/// A copy of an `lq_step`. To commit it: delete `removed`, apply `renamed`, insert `outputs`, apply `metadata`.
struct Step {
    size_t index = 0;
    std::string name;
    /// The entries have null data, which you must fill in.
    std::vector<Entry> inputs, outputs;
    std::vector<std::string> removed;
    /// Old names and new ones.
    std::vector<std::pair<std::string, std::string>> renamed;
    /// A key without a value is to be deleted.
    std::vector<std::pair<std::string, std::optional<std::string>>> metadata;
};

/// The steps that would rewrite a table. It does not refer to that table.
class Plan {
public:
    explicit Plan(detail::Handle<lq_plan> handle) noexcept : handle_(std::move(handle)) {}

    /// Returns the steps, which must be committed in order.
    std::vector<Step> steps() const {
        std::vector<Step> result(lq_plan_step_count(get()));
        for (size_t index = 0; index < result.size(); index++) {
            const lq_step &raw = *lq_plan_step(get(), index);
            Step &step = result[index];
            step.index = index;
            step.name = raw.name;
            for (size_t i = 0; i < raw.input_count; i++) step.inputs.push_back(Entry::of(raw.inputs[i]));
            for (size_t i = 0; i < raw.output_count; i++) step.outputs.push_back(Entry::of(raw.outputs[i]));
            step.removed.assign(raw.removed, raw.removed + raw.removed_count);
            for (size_t i = 0; i < raw.renamed_count; i++)
                step.renamed.emplace_back(raw.renamed[i].key, raw.renamed[i].value);
            for (size_t i = 0; i < raw.metadata_count; i++) {
                const auto [key, value] = raw.metadata[i];
                step.metadata.emplace_back(key, value ? std::optional<std::string>(value) : std::nullopt);
            }
        }
        return result;
    }

    Report report() const { return Report(detail::make<lq_report>(lq_plan_report, get())); }
    const lq_plan *get() const noexcept { return handle_.get(); }

private:
    detail::Handle<lq_plan> handle_;
};

/// Caches expensive resources. Several threads may use one context at once. Each `options` argument is a JSON object.
class Context {
public:
    Context() : handle_(detail::make<lq_context>(lq_context_new)) {}

    /// Decides what to convert, and changes nothing.
    Plan plan(const Table &table, const std::string &options = "{}") const {
        return Plan(detail::make<lq_plan>(lq_plan_new, get(), table.get(), options.c_str()));
    }

    /// Runs one of `plan`'s steps, once you have given its inputs and outputs their data. It commits nothing.
    void run_step(const Plan &plan, const Step &step, const Hooks &hooks = {}) const {
        const std::vector<lq_entry> inputs = detail::views(step.inputs), outputs = detail::views(step.outputs);
        detail::Bridge::run(hooks, [&](const lq_hooks *raw) {
            detail::call(lq_run_step, get(), plan.get(), step.index, inputs.data(), inputs.size(), outputs.data(),
                         outputs.size(), raw);
        });
    }

    /// The plan for what is left, after a step of `plan` has failed with `LQ_ERROR_INACCURATE`. Commit the steps that
    /// have succeeded first.
    Plan revise(const Plan &plan) const { return Plan(detail::make<lq_plan>(lq_plan_revise, get(), plan.get())); }

    /// Rewrites `table`. After an exception it is loadable, and a second call finishes the job.
    Report quantize(Table &table, const std::string &options = "{}", const Hooks &hooks = {}) const {
        return Report(detail::report_with_hooks(hooks, lq_quantize, get(), table.get(), options.c_str()));
    }

    /// Plans from the headers of a safetensors file, a shard index, or a folder of shards. Paths are UTF-8.
    Report plan_file(const std::string &input, const std::string &options = "{}") const {
        return Report(detail::make<lq_report>(lq_plan_file, get(), input.c_str(), options.c_str()));
    }

    /// Converts a file in bounded memory. The output is written atomically.
    Report convert_file(const std::string &input, const std::string &output, const std::string &options = "{}",
                        const Hooks &hooks = {}) const {
        return Report(
            detail::report_with_hooks(hooks, lq_convert_file, get(), input.c_str(), output.c_str(), options.c_str()));
    }

    const lq_context *get() const noexcept { return handle_.get(); }

private:
    detail::Handle<lq_context> handle_;
};

/// Counts the formats in `input` and lists its faults. If `against` is the original model, also measures each layer's
/// error.
inline Report inspect_file(const std::string &input, const std::optional<std::string> &against = std::nullopt,
                           const Hooks &hooks = {}) {
    const char *source = against ? against->c_str() : nullptr;
    return Report(detail::report_with_hooks(hooks, lq_inspect_file, input.c_str(), source));
}

/// Lists all the files of a model, given any of its shards, their index or their folder.
inline Report model_files(const std::string &input) {
    return Report(detail::make<lq_report>(lq_model_files, input.c_str()));
}

/// Lists the tensors of a GGUF file with their offsets, and the metadata needed to convert a table of them.
inline Report gguf_contents(const std::string &input) {
    return Report(detail::make<lq_report>(lq_gguf_contents, input.c_str()));
}

/// The parts that `encode` writes, by their `LQ_PART_` numbers: each with its size, and null data.
inline std::vector<lq_buffer> encode_sizes(lq_encoding encoding) {
    encoding.struct_size = sizeof encoding;
    std::vector<lq_buffer> parts(LQ_PART_COUNT);
    detail::call(lq_encode_sizes, &encoding, parts.data());
    return parts;
}

/// Encodes one matrix into your buffers, with no table or plan.
inline void encode(lq_encoding encoding, const void *values, const std::vector<lq_buffer> &parts) {
    encoding.struct_size = sizeof encoding;
    detail::call(lq_encode, &encoding, values, parts.data(), parts.size());
}

/// The inverse of `encode`: fills `values`, whose type is `encoding.dtype`.
inline void decode(lq_encoding encoding, const std::vector<lq_buffer> &parts, void *values) {
    encoding.struct_size = sizeof encoding;
    detail::call(lq_decode, &encoding, parts.data(), parts.size(), values);
}

/// Lists the GPUs. A missing driver is not an error.
inline Report probe() { return Report(detail::make<lq_report>(lq_probe)); }

/// The table of formats.
inline Report formats() { return Report(detail::make<lq_report>(lq_formats)); }

/// The list of built-in recipes, or the one called `name`.
inline Report recipes(const std::optional<std::string> &name = std::nullopt) {
    return Report(detail::make<lq_report>(lq_recipes, name ? name->c_str() : nullptr));
}

inline std::string version() { return lq_version(); }

}  // namespace loadquant

#endif  // LOADQUANT_HPP
