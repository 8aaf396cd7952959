// The driver calls that need a context. Work stays queued until its stream is synchronized, and only then resolves its
// addresses, so that a missing wait or an early free is detected.

#include <cstdio>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "memory.h"

namespace {

struct Stream {
    int device;
    // Whether the stream synchronizes with the default stream.
    bool is_blocking;
    std::deque<std::function<void()>> queue;
};

struct Context {
    int references;
    size_t used;
    Stream default_stream;
};

struct Function {
    int device;
    const Kernel* kernel;
};

struct Module {
    int device;
    const std::vector<Kernel>* kernels;
    std::map<std::string, Function> functions;
};

std::mutex big_lock;
Context contexts[MAX_DEVICES];
thread_local Context* current;
std::map<uintptr_t, std::unique_ptr<Allocation>> allocations;
std::set<Stream*> streams;
std::set<Module*> modules;
std::set<const Function*> functions;
std::map<std::string, long long> counts;
std::string work_log;

void require(bool holds, int code, const char* otherwise) {
    if (!holds) throw Misuse{code, otherwise};
}

// Runs a call's body. The body may also return an ordinary error, which does not count as misuse.
template <class Body>
int guarded(Body body) {
    const std::lock_guard<std::mutex> guard(big_lock);
    try {
        if constexpr (std::is_void_v<decltype(body())>) return body(), SUCCESS;
        else return body();
    } catch (const Misuse& misuse) {
        ++counts["misuses"];
        fprintf(stderr, "mock: %s\n", misuse.what);
        return misuse.code;
    }
}

template <class Body>
int call(Body body) {
    const int error = begin_call();
    return error ? error : guarded(body);
}

// A call that frees or waits takes effect even when a failure is injected. A real driver fails such calls only when the
// context is lost, and then its memory and work are gone too.
template <class Body>
int cleanup_call(Body body) {
    const int error = begin_call(), outcome = guarded(body);
    return error ? error : outcome;
}

void require_driver() { require(has_started(), NOT_INITIALIZED, "cuInit has not been called"); }

int current_device() {
    require(current && current->references > 0, INVALID_CONTEXT, "no context is current");
    return int(current - contexts);
}

void require_current(int device) {
    require(device == current_device(), INVALID_CONTEXT, "the current context is another device's");
}

const Allocation* allocation_at(uintptr_t address) {
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return nullptr;
    const Allocation* found = std::prev(after)->second.get();
    return address - found->address() < found->len ? found : nullptr;
}

char* bytes_at(int device, uintptr_t address, size_t len, int code = INVALID_VALUE) {
    const Allocation* found = allocation_at(address);
    require(found && found->device == device, code, "an address is not live memory of the right device");
    require(len <= found->address() + found->len - address, code, "a range runs past the end of its allocation");
    return found->at(address);
}

uintptr_t allocate(int device, size_t len) {
    require(len > 0, INVALID_VALUE, "an allocation of no bytes");
    auto allocation = std::make_unique<Allocation>(device, len);
    const uintptr_t address = allocation->address();
    allocations[address] = std::move(allocation);
    return address;
}

// Returns the length that was freed.
size_t deallocate(int device, uintptr_t address) {
    const auto found = allocations.find(address);
    require(found != allocations.end() && found->second->device == device, INVALID_VALUE, "a bad address is freed");
    const auto allocation = std::move(allocations.extract(found).mapped());
    require(allocation->has_clean_margins(), ILLEGAL_ADDRESS, "something wrote just outside an allocation");
    return allocation->len;
}

void add_used(const char* kind, long long bytes) {
    long long& peak = counts[std::string("peak_") + kind];
    peak = std::max(peak, counts[kind] += bytes);
}

// The handles 0, 1 and 2 name a default stream.
Stream& stream_of(Stream* handle) {
    const int device = current_device();
    if (reinterpret_cast<uintptr_t>(handle) <= 2) return current->default_stream;
    require(streams.count(handle), INVALID_HANDLE, "there is no such stream");
    require(handle->device == device, INVALID_HANDLE, "the stream is another device's");
    return *handle;
}

void drain(Stream& stream) {
    while (!stream.queue.empty()) {
        const auto work = std::move(stream.queue.front());
        stream.queue.pop_front();
        --counts["queued"];
        work();
    }
}

void enqueue(Stream* handle, const std::string& what, size_t size, std::function<void()> work) {
    Stream& stream = stream_of(handle);
    const bool is_default = &stream == &current->default_stream;
    if (stream.is_blocking) drain(current->default_stream);
    for (Stream* other : streams) {
        if (is_default && other->is_blocking && other->device == current_device()) drain(*other);
    }
    stream.queue.push_back(std::move(work));
    counts["peak_queued"] = std::max(counts["peak_queued"], ++counts["queued"]);
    work_log += what + " " + std::to_string(size) + " " + std::to_string(current_device()) + " " +
                std::to_string(reinterpret_cast<uintptr_t>(handle)) + "\n";
}

void enqueue_copy(Stream* stream, const char* what, int to_device, uintptr_t to, int from_device, uintptr_t from,
                  size_t len) {
    bytes_at(to_device, to, len), bytes_at(from_device, from, len);
    enqueue(stream, what, len, [=] { memmove(bytes_at(to_device, to, len), bytes_at(from_device, from, len), len); });
}

// Pageable memory is copied during the call, as a driver does.
void upload(uintptr_t to, const char* from, size_t len, Stream* stream) {
    const int device = current_device();
    if (len == 0) return;
    const auto pinned = uintptr_t(from);
    if (allocation_at(pinned)) return enqueue_copy(stream, "upload", device, to, Allocation::HOST, pinned, len);
    bytes_at(device, to, len);
    const std::string copy(from, len);
    enqueue(stream, "upload", len, [=] { memcpy(bytes_at(device, to, len), copy.data(), len); });
}

void download(char* to, uintptr_t from, size_t len, Stream* stream) {
    const int device = current_device();
    if (len == 0) return;
    const auto pinned = uintptr_t(to);
    if (allocation_at(pinned)) return enqueue_copy(stream, "download", Allocation::HOST, pinned, device, from, len);
    bytes_at(device, from, len);
    enqueue(stream, "download", len, [=] { memcpy(to, bytes_at(device, from, len), len); });
    drain(stream_of(stream));
}

// The kernels of each PTX that has been translated.
std::map<std::string, std::vector<Kernel>>& translated() {
    static std::map<std::string, std::vector<Kernel>> kernels;
    return kernels;
}

// What a driver checks in the header of some PTX. A target such as sm_120a is for that SM alone.
int check_header(const std::string& ptx, int sm) {
    double version = 0;
    int target = 0;
    char suffix = 0;
    sscanf(ptx.c_str() + ptx.find("\n.version"), " .version %lf .target sm_%d%c", &version, &target, &suffix);
    const char* newest = getenv("STAND_IN_PTX_VERSION");
    if (newest && version > atof(newest)) return UNSUPPORTED_PTX_VERSION;
    require(suffix == 'a' ? target == sm : target <= sm, INVALID_PTX, "the PTX is not for this SM");
    require(ptx.find("e2m1x2") == ptx.npos || (suffix == 'a' && version > 8.55), INVALID_PTX, "this target has no E2M1");
    work_log += "module " + std::to_string(target) + " " + std::to_string(current_device()) + " 0\n";
    return SUCCESS;
}

}  // namespace

bool add_module(const char* text, std::initializer_list<Kernel> kernels) { return translated().emplace(text, kernels).second; }

Span span_at(int device, uintptr_t address) {
    const Allocation* found = allocation_at(address);
    return found && found->device == device ? Span{found->address(), found->len, found->at(found->address())} : Span{};
}

extern "C" {

EXPORT long long mock_count(const char* name) {
    const std::lock_guard<std::mutex> guard(big_lock);
    long long live = allocations.size() + streams.size() + modules.size();
    for (const Context& context : contexts) live += context.references;
    return strcmp(name, "live") == 0 ? live : counts[name];
}

// Returns the log and clears it. Each peak is reset to its current value.
EXPORT const char* mock_take_log() {
    const std::lock_guard<std::mutex> guard(big_lock);
    static std::string taken;
    taken = std::move(work_log), work_log.clear();
    for (const std::string kind : {"device_bytes", "pinned_bytes", "queued"}) counts["peak_" + kind] = counts[kind];
    return taken.c_str();
}

EXPORT int cuDevicePrimaryCtxRetain(Context** context, int device) {
    return call([&] {
        require(sm_of(device), INVALID_DEVICE, "there is no such device");
        ++counts["retains"];
        ++(*context = &contexts[device])->references;
    });
}

EXPORT int cuDevicePrimaryCtxRelease_v2(int device) {
    return cleanup_call([&] {
        require(unsigned(device) < MAX_DEVICES && contexts[device].references, INVALID_CONTEXT, "not retained");
        --contexts[device].references;
    });
}

EXPORT int cuCtxGetDevice(int* device) { return call([&] { *device = current_device(); }); }

// These two only touch the thread's own state, so they are not counted and never made to fail.
EXPORT int cuCtxGetCurrent(Context** context) { return guarded([&] { require_driver(), *context = current; }); }

EXPORT int cuCtxSetCurrent(Context* context) {
    return guarded([&] {
        require_driver();
        require(!context || (context >= contexts && context < std::end(contexts)), INVALID_CONTEXT, "no such context");
        current = context;
    });
}

EXPORT int cuCtxSynchronize() {
    return call([] {
        ++counts["waits"], drain(stream_of(nullptr));
        for (Stream* stream : streams) {
            if (stream->device == current_device()) drain(*stream);
        }
    });
}

EXPORT int cuStreamCreate(Stream** stream, unsigned flags) {
    return call([&] { streams.insert(*stream = new Stream{current_device(), flags == 0, {}}); });
}

EXPORT int cuStreamDestroy_v2(Stream* stream) {
    return cleanup_call([&] {
        require(streams.count(stream), INVALID_HANDLE, "there is no such stream");
        drain(stream_of(stream));
        streams.erase(stream);
        delete stream;
    });
}

EXPORT int cuStreamSynchronize(Stream* stream) {
    return cleanup_call([&] { ++counts["waits"], drain(stream_of(stream)); });
}

EXPORT int cuMemAlloc_v2(uintptr_t* address, size_t len) {
    return call([&] {
        const int device = current_device();
        if (current->used + len > memory_of_a_device()) return OUT_OF_MEMORY;
        *address = allocate(device, len);
        current->used += len, add_used("device_bytes", len);
        return SUCCESS;
    });
}

EXPORT int cuMemFree_v2(uintptr_t address) {
    return cleanup_call([&] {
        const long long len = deallocate(current_device(), address);
        current->used -= len, add_used("device_bytes", -len);
    });
}

EXPORT int cuMemHostAlloc(uintptr_t* address, size_t len, unsigned) {
    return call([&] { current_device(), *address = allocate(Allocation::HOST, len), add_used("pinned_bytes", len); });
}

EXPORT int cuMemFreeHost(uintptr_t address) {
    return cleanup_call([&] {
        current_device();
        add_used("pinned_bytes", -(long long)deallocate(Allocation::HOST, address));
    });
}

EXPORT int cuPointerGetAttribute(int* value, int attribute, uintptr_t address) {
    return call([&] {
        require(attribute == 9, INVALID_VALUE, "the only pointer attribute here is the device's ordinal");
        const Allocation* found = allocation_at(address);
        if (found) *value = std::max(found->device, 0);
        return found ? SUCCESS : INVALID_VALUE;
    });
}

EXPORT int cuMemcpyHtoDAsync_v2(uintptr_t to, const char* from, size_t len, Stream* stream) {
    return call([&] { upload(to, from, len, stream); });
}

EXPORT int cuMemcpyDtoHAsync_v2(char* to, uintptr_t from, size_t len, Stream* stream) {
    return call([&] { download(to, from, len, stream); });
}

EXPORT int cuMemcpyDtoDAsync_v2(uintptr_t to, uintptr_t from, size_t len, Stream* stream) {
    return call([&] { enqueue_copy(stream, "copy", current_device(), to, current_device(), from, len); });
}

EXPORT int cuMemcpyHtoD_v2(uintptr_t to, const char* from, size_t len) {
    return call([&] { upload(to, from, len, nullptr), drain(stream_of(nullptr)); });
}

EXPORT int cuMemcpyDtoH_v2(char* to, uintptr_t from, size_t len) {
    return call([&] { download(to, from, len, nullptr), drain(stream_of(nullptr)); });
}

EXPORT int cuMemsetD8Async(uintptr_t to, unsigned char value, size_t len, Stream* stream) {
    return call([&] {
        const int device = current_device();
        bytes_at(device, to, len);
        enqueue(stream, "fill", len, [=] { memset(bytes_at(device, to, len), value, len); });
    });
}

EXPORT int cuModuleLoadData(Module** module, const char* text) {
    return call([&] {
        const std::string ptx = text;
        const auto found = translated().find(ptx.substr(std::min(ptx.find(".address_size"), ptx.size())));
        require(found != translated().end(), INVALID_PTX, "this is not the PTX that the mock was built from");
        const int refusal = check_header(ptx, sm_of(current_device()));
        if (!refusal) modules.insert(*module = new Module{current_device(), &found->second, {}});
        return refusal;
    });
}

EXPORT int cuModuleUnload(Module* module) {
    return cleanup_call([&] {
        require(modules.count(module), INVALID_HANDLE, "there is no such module");
        require_current(module->device);
        for (const auto& named : module->functions) functions.erase(&named.second);
        modules.erase(module);
        delete module;
    });
}

EXPORT int cuModuleGetFunction(const Function** function, Module* module, const char* name) {
    return call([&] {
        require(modules.count(module), INVALID_HANDLE, "there is no such module");
        require_current(module->device);
        const auto is_it = [&](const Kernel& kernel) { return strcmp(kernel.name, name) == 0; };
        const auto kernel = std::find_if(module->kernels->begin(), module->kernels->end(), is_it);
        require(kernel != module->kernels->end(), NOT_FOUND, "the PTX has no such kernel");
        functions.insert(*function = &(module->functions[name] = {module->device, &*kernel}));
    });
}

EXPORT int cuLaunchKernel(const Function* function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                          unsigned block_y, unsigned block_z, unsigned shared, Stream* stream, char** arguments,
                          void**) {
    return call([&] {
        require(functions.count(function), INVALID_HANDLE, "there is no such function");
        require_current(function->device);
        require(blocks >= 1 && blocks < 1u << 31 && threads >= 1 && threads <= function->kernel->max_threads, INVALID_VALUE,
                "a launch is beyond the limits");
        require(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1 && shared == 0 && threads % 32 == 0,
                INVALID_VALUE, "the mock runs only rows of whole warps, with no dynamic shared memory");
        const Kernel* kernel = function->kernel;
        std::vector<char> argument(arguments[0], arguments[0] + kernel->argument_size);
        enqueue(stream, kernel->name, blocks, [=]() mutable {
            require(functions.count(function), LAUNCH_FAILED, "a module was unloaded under its kernel");
            run_grid(*kernel, argument.data(), function->device, blocks, threads);
        });
    });
}

}  // extern "C"
