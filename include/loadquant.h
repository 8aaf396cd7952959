/* loadquant: quantizes a model's state dict in place while it loads.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * Describe your tensors as lq_entry and make a table with lq_table_new, or open a file with
 * lq_table_open. Then either
 *   - call lq_quantize, which rewrites the table, and read it back with lq_table_weight; or
 *   - call lq_plan_new, and lq_run_step for each step, into buffers of your own.
 * To encode or decode one matrix, with no table or plan, call lq_encode or lq_decode.
 *
 * Conventions
 *   - A call that can fail returns 0 or an LQ_ERROR_ number. If its last argument is not null,
 *     it receives null, or an error to free with lq_error_free. On failure, the other results
 *     are set to null.
 *   - Whoever allocates frees. Each object has an lq_*_free, which accepts null. A pointer that
 *     you get from an object lives as long as the object, unless the call says otherwise.
 *   - Strings are NUL-terminated UTF-8. Nothing that you pass is kept, except tensor data.
 *   - Calls are thread-safe, but a table that is being changed belongs to one thread.
 *   - The library does nothing at load, prints nothing, and leaves no thread running between
 *     calls. It touches the CUDA driver only when the options or the tensors need it, and
 *     restores your current CUDA context.
 *
 * Options are one JSON object. Every key is optional, and an unknown key is an error.
 *   engine      the program that will load the result: "comfyui" (the default for a table; or a
 *               release, such as "comfyui-0.38"), "pytorch", "transformers", "vllm", "sglang",
 *               "llama.cpp", "stable-diffusion.cpp", "comfyui-gguf". It sets the defaults of
 *               dialect, recipe and loadable
 *   recipe      "auto", a built-in name (see lq_recipes), a path, or a recipe object
 *   format      "auto", "fp8", "fp8-e5m2", "mxfp8", "nvfp4", "int8", "int8-convrot",
 *               "int4-convrot", "w6a8", "w5a8", "w4a8", "w3a8"; "svdquant", which needs a profile;
 *               "fp8-channel", "fp8-block", "mxfp4", "w4a16" for transformers, vLLM and SGLang;
 *               "q8_0", "q6_k", "q5_k", "q4_k", "q3_k", "q2_k", "q5_1", "q5_0", "q4_1", "q4_0",
 *               "iq4_nl", "iq4_xs" and mixes such as "Q4_K_M", which imply the ggml dialect;
 *               "bf16", "f16" or "f32" to dequantize; lq_formats lists them all
 *   target      the GPU that will run the model: "auto" (this machine's), "none", or a compute
 *               capability such as "sm_86" (RTX 30), "sm_89" (RTX 40) or "sm_120" (RTX 50)
 *   dialect     how tensors are named and packed: "comfy", "comfy-legacy", "compressed-tensors",
 *               "modelopt", "gpt-oss", "ggml"
 *   scales      "search" (default; lower error below 8 bits) or "absmax" (no search)
 *   profile     the path of a calibration profile (docs/profiles.md) or a llama.cpp imatrix. It
 *               enables calibrated rounding, and provides the input scales
 *               of "fp8", which serving engines require. A plan keeps the file open
 *   quantize_activations   true to make a serving engine quantize the activations of "nvfp4"
 *               layers to 4 bits; it needs a profile
 *   smooth      true to give ComfyUI's "nvfp4" layers a "pre_quant_scale" from the profile. The
 *               loader must then apply it to the inputs, and divide a LoRA's change by it
 *   rank        the rank of the 16-bit branch of "svdquant", from 1 to 256; by default 32
 *   backend     where the conversion runs: "auto", "cpu", "cuda"; the result is the same on each
 *   device      the device for the results, such as "cpu" or "cuda:0"; by default the source's
 *   requantize  true to also convert layers that are already quantized
 *   allow_inaccurate   true to quantize a layer even if its error is too large, and to accept a
 *               file that looks like an unfinished download; both give a warning
 *   budget      quantize just enough to fit: "12GiB", "40%", "gpu", or bytes (100,000 or more)
 *   include, exclude        globs that restrict the recipe's layers
 *   keep_first, keep_last   the number of blocks to leave unchanged at the start and the end
 *   native      a list of formats; "auto" assumes that only these are fast on the target
 *   measured    {format: {"speed", "error"}} for each format that works on the target machine: a
 *               layer's speedup over the unquantized one, and the relative error of its output.
 *               It overrides target and native, and "auto" chooses only among these formats
 *   failing_shapes  {format: [[rows, width], ...]}: the shapes on which a format's kernel fails on
 *               the target machine. They are treated as unsupported by that format
 *   loadable    a list of all the formats that your loader can load, or its release, such as
 *               "comfyui-0.38". "comfy-kitchen" selects the engine "pytorch"
 *   weight_only true if your engine dequantizes the weights for every matmul, so no format is faster
 *   full_precision  {key: format} for weights whose activations must not be quantized in that format
 *   decoded_bytes  the bytes that you have added by dequantizing layers before the call. The report's
 *               first size, and a percentage budget, leave them out
 *   held        {key: reason} for weights that must not be quantized; the report shows the reason
 *   modules     {key: {"kind", "aliases"}}, with which the Python package describes a torch module
 *   profile_pending   true to plan "svdquant" before its profile is recorded; such a plan cannot run
 *   checked     true if you have checked each layer against your loader, and exclude those that it
 *               cannot load quantized; otherwise the built-in knowledge of the engine decides
 *   threads     the number of CPU threads; all cores by default
 *   source_config   the source's quantization_config, for compressed-tensors or modelopt tensors
 *   model_type  the model_type from config.json, so that the report can say which engines load it
 *   folder      the folder with the files that a recipe embeds, such as a tokenizer
 *   overwrite   true to let lq_convert_file replace an existing output
 */

#ifndef LOADQUANT_H
#define LOADQUANT_H

/* Generated by cbindgen from src/ffi. Do not edit. */

#include <stddef.h>
#include <stdint.h>

/**
 * The indices of a result's parts. ggml's types have only the codes.
 */
#define LQ_PART_CODES 0

#define LQ_PART_BLOCK_SCALES 1

#define LQ_PART_ROW_SCALES 2

#define LQ_PART_TENSOR_SCALE 3

#define LQ_PART_CODEBOOK 4

#define LQ_PART_COUNT 5

/**
 * Only an `lq_weight` in "svdquant" has these parts. Its `part_count` is then larger than `LQ_PART_COUNT`.
 */
#define LQ_PART_SMOOTH_FACTOR 5

#define LQ_PART_PROJ_DOWN 6

#define LQ_PART_PROJ_UP 7

/**
 * Do not search for scales, as with the option `scales` set to "absmax".
 */
#define LQ_ENCODE_ABSMAX 1

/**
 * Host memory.
 */
#define LQ_DEVICE_CPU 0

/**
 * Memory of the CUDA device `ordinal`, in its primary context.
 */
#define LQ_DEVICE_CUDA 1

/**
 * Allows the quantized data to overwrite this entry's own bytes. The entry must be contiguous host memory that no
 * other entry overlaps. If it is overwritten, it keeps its pointer and is not released. If that is impossible (padding
 * makes the result larger, or the source is quantized), the entry is replaced and released like any other.
 */
#define LQ_ENTRY_OVERWRITE 1

/**
 * Set by loadquant: the table allocated or mapped the data, and frees it. Ignored in entries passed in.
 */
#define LQ_ENTRY_TABLE_OWNED 2

/**
 * `reduce_amax` is given one value per matrix.
 */
#define LQ_AMAX_TENSOR 0

/**
 * `reduce_amax` is given one value per row. Reduce them only if the ranks split the columns.
 */
#define LQ_AMAX_ROWS 1

/**
 * Caches expensive resources, such as CUDA modules and pinned buffers, and creates them on first use. Several threads
 * may use one context at once.
 */
typedef struct lq_context lq_context;

/**
 * Why a call failed.
 */
typedef struct lq_error lq_error;

/**
 * The steps that would rewrite a table. It does not refer to the table that it was made from.
 */
typedef struct lq_plan lq_plan;

/**
 * The result of a call, as text for people and as JSON for programs.
 */
typedef struct lq_report lq_report;

/**
 * A state dict: named tensors, and the metadata of their file's header. It copies names and
 * shapes, and borrows data.
 */
typedef struct lq_table lq_table;

/**
 * 0 for success, or one of the `LQ_ERROR_` numbers.
 */
typedef int32_t lq_status;

/**
 * One of the `LQ_DTYPE_` numbers, which are named as in safetensors. Data is little-endian.
 * F4 and F6 are packed, and their shapes count values.
 */
typedef uint32_t lq_dtype;

/**
 * Describes a matrix and how it is encoded. Zero the struct, set `struct_size`, and fill in the fields that you need.
 */
typedef struct lq_encoding {
  /**
   * `sizeof(lq_encoding)`.
   */
  size_t struct_size;
  /**
   * A format name, case-insensitive. The result of `ggml_type_name` is accepted.
   */
  const char *format;
  /**
   * The layout to write, or null for the first of "comfy", "compressed-tensors" and "ggml" that supports the format.
   */
  const char *dialect;
  size_t rows;
  size_t width;
  /**
   * The type of the unquantized values: `LQ_DTYPE_BF16`, `LQ_DTYPE_F16` or `LQ_DTYPE_F32`.
   */
  lq_dtype dtype;
  /**
   * `LQ_ENCODE_` bits.
   */
  uint32_t flags;
  /**
   * Null, or `width` values as in ggml's imatrix: the mean square of each column's inputs, in any unit.
   */
  const float *importance;
  /**
   * The maximum number of threads. With 0 or 1, all the work is done on the calling thread.
   */
  size_t threads;
} lq_encoding;

/**
 * Host memory, at any alignment.
 */
typedef struct lq_buffer {
  void *data;
  size_t byte_len;
} lq_buffer;

/**
 * How far the work has come. Later releases may add fields at the end.
 */
typedef struct lq_progress {
  /**
   * The name of the current step.
   */
  const char *name;
  /**
   * Source bytes done so far, over the whole plan.
   */
  uint64_t bytes_done;
  uint64_t bytes_total;
} lq_progress;

/**
 * One tensor. Zero the fields that you do not need.
 */
typedef struct lq_entry {
  /**
   * The key, in UTF-8.
   */
  const char *name;
  /**
   * The first element, at any alignment. It is only read, unless `flags` says otherwise.
   * It may be null for an empty tensor, and in a table that is only planned; even there
   * `comfy_quant` markers need their data.
   */
  void *data;
  /**
   * Without strides, exactly the size that shape and dtype give. With strides, at least the
   * distance from the lowest element to the end of the highest.
   */
  uint64_t byte_len;
  /**
   * `ndim` sizes, outermost first.
   */
  const int64_t *shape;
  /**
   * `ndim` steps, in elements, or null for row-major order. They may be zero or negative.
   */
  const int64_t *strides;
  /**
   * The number of dimensions, 32 at most; 0 for a scalar.
   */
  uint32_t ndim;
  /**
   * One of the `LQ_DTYPE_` numbers.
   */
  lq_dtype dtype;
  /**
   * One of the `LQ_DEVICE_` numbers.
   */
  uint32_t device;
  /**
   * Which GPU, for `LQ_DEVICE_CUDA`.
   */
  uint32_t ordinal;
  /**
   * `LQ_ENTRY_` bits.
   */
  uint64_t flags;
  /**
   * An opaque value that identifies the allocation behind `data`. See `lq_hooks.release`.
   */
  void *owner;
} lq_entry;

/**
 * Optional callbacks. Zero the struct, set `struct_size`, and fill in those that you need.
 * They run on the calling thread. They must not unwind, or use the running call's context or table.
 */
typedef struct lq_hooks {
  /**
   * `sizeof(lq_hooks)`.
   */
  size_t struct_size;
  /**
   * Passed to every hook.
   */
  void *user;
  /**
   * Called between and during steps. Return nonzero to cancel, and keep returning it, because a step that has begun
   * to overwrite its source finishes first.
   */
  int32_t (*progress)(void *user, const struct lq_progress *progress);
  /**
   * For `lq_quantize`: point `entry->data` at `entry->byte_len` bytes on the entry's device,
   * and set `entry->owner` if you like. Return nonzero on failure. The memory is yours to
   * free. Without this hook the table allocates, and frees in `lq_table_free`.
   */
  int32_t (*allocate)(void *user, struct lq_entry *entry);
  /**
   * For `lq_quantize`: called when the table no longer uses your memory. This happens to a source after its step is
   * committed, and to an output of `allocate` whose step failed. Entries that share an `owner` (or, without an
   * owner, a `data` pointer) are released once, when the last of them is removed.
   */
  void (*release)(void *user, const struct lq_entry *entry);
  /**
   * The `CUstream` on which GPU `ordinal`'s tensors are produced. The work is queued there,
   * and is finished when the step returns. Without this hook it is the default stream.
   */
  void *(*stream)(void *user, uint32_t ordinal);
  /**
   * For tensor parallelism: replace each of `count` values by its maximum over the ranks,
   * before the scales are fixed. `scope` is an `LQ_AMAX_` number. Return nonzero to cancel.
   */
  int32_t (*reduce_amax)(void *user, const char *name, uint32_t scope, float *amax, size_t count);
} lq_hooks;

/**
 * Two strings: a metadata key and its value, or an old name and a new one.
 */
typedef struct lq_pair {
  const char *key;
  const char *value;
} lq_pair;

/**
 * One step of a plan. To commit it once `lq_run_step` has succeeded: delete `removed`, apply
 * `renamed`, insert `outputs`, and apply `metadata`. Later releases may add fields at the end.
 */
typedef struct lq_step {
  /**
   * The key of the first weight that it converts, or a description.
   */
  const char *name;
  /**
   * The entries that it reads, with null data.
   */
  const struct lq_entry *inputs;
  size_t input_count;
  /**
   * The entries that it writes, with null data, and the size and device that each needs.
   */
  const struct lq_entry *outputs;
  size_t output_count;
  /**
   * The keys to remove from the table, including those of the inputs.
   */
  const char *const *removed;
  size_t removed_count;
  /**
   * Entries that keep their data under a new name.
   */
  const struct lq_pair *renamed;
  size_t renamed_count;
  /**
   * Metadata to set; a null value deletes its key.
   */
  const struct lq_pair *metadata;
  size_t metadata_count;
} lq_step;

/**
 * One of the model's tensors as a loader needs to know it, whether or not it is quantized. Later releases may add
 * fields at the end.
 */
typedef struct lq_weight {
  /**
   * The model's own name for it. That is the name of its codes, except that `x.weight_packed` is `x.weight`.
   */
  const char *name;
  /**
   * "bf16", "f16" or "f32"; a ggml type in lower case; or a format that is stored exactly as loadquant stores it.
   * Null for anything else, such as integers or another tool's layout.
   */
  const char *format;
  /**
   * The dialect of a quantized `format`, and otherwise null.
   */
  const char *dialect;
  /**
   * A few words on how it is stored, for messages. Never null.
   */
  const char *layout;
  /**
   * `ndim` sizes of the decoded values, outermost first. For a layout that loadquant cannot decode, other than ggml's
   * types, it is the stored shape.
   */
  const int64_t *shape;
  uint32_t ndim;
  /**
   * The `ggml_type` of the codes, or -1 if ggml has no such type.
   */
  int32_t ggml_type;
  /**
   * The entries that store it, indexed by the `LQ_PART_` numbers, with null for a part that it does not have. The
   * codes are never null. Stacked experts lie one after another in each part.
   */
  const struct lq_entry *const *parts;
  size_t part_count;
} lq_weight;

/**
 * Success.
 */
#define LQ_OK 0

/**
 * A null pointer, or another misuse of a call.
 */
#define LQ_ERROR_INVALID_ARGUMENT 1

/**
 * A tensor or a quantized layer is inconsistent.
 */
#define LQ_ERROR_INVALID_TENSOR 2

/**
 * An unknown option, or a bad value.
 */
#define LQ_ERROR_INVALID_OPTIONS 3

/**
 * A recipe cannot be found or read.
 */
#define LQ_ERROR_INVALID_RECIPE 4

/**
 * A weight holds a NaN or an infinity.
 */
#define LQ_ERROR_NON_FINITE 5

/**
 * A buffer could not be allocated, on the host or on a GPU.
 */
#define LQ_ERROR_OUT_OF_MEMORY 6

/**
 * A hook asked to stop.
 */
#define LQ_ERROR_CANCELLED 7

/**
 * The request is valid, but its result would not load correctly.
 */
#define LQ_ERROR_UNSUPPORTED 8

/**
 * The CUDA driver is missing or failed.
 */
#define LQ_ERROR_CUDA 9

/**
 * Reading or writing a file failed.
 */
#define LQ_ERROR_IO 10

/**
 * A file is corrupt or of the wrong type.
 */
#define LQ_ERROR_INVALID_FILE 11

/**
 * A bug in loadquant.
 */
#define LQ_ERROR_INTERNAL 12

/**
 * A step did not run, because its format is too inaccurate for a layer. See `lq_plan_revise`.
 */
#define LQ_ERROR_INACCURATE 13

#define LQ_DTYPE_BF16 1

#define LQ_DTYPE_F16 2

#define LQ_DTYPE_F32 3

#define LQ_DTYPE_F64 4

#define LQ_DTYPE_F8_E4M3 5

#define LQ_DTYPE_F8_E5M2 6

#define LQ_DTYPE_F8_E8M0 7

#define LQ_DTYPE_U8 8

#define LQ_DTYPE_I8 9

#define LQ_DTYPE_U16 10

#define LQ_DTYPE_I16 11

#define LQ_DTYPE_U32 12

#define LQ_DTYPE_I32 13

#define LQ_DTYPE_U64 14

#define LQ_DTYPE_I64 15

#define LQ_DTYPE_BOOL 16

#define LQ_DTYPE_C64 17

#define LQ_DTYPE_F4 18

#define LQ_DTYPE_F6_E2M3 19

#define LQ_DTYPE_F6_E3M2 20

#define LQ_DTYPE_F8_E4M3FNUZ 21

#define LQ_DTYPE_F8_E5M2FNUZ 22

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The library's version, such as "0.3.0".
 */
const char *lq_version(void);

/**
 * Makes a context. This does not touch the GPU.
 */
lq_status lq_context_new(struct lq_context **context, struct lq_error **error);

/**
 * Frees a context. Tables, plans and reports may outlive it.
 */
void lq_context_free(struct lq_context *context);

/**
 * Sets `byte_len` in each of the `LQ_PART_COUNT` `parts`, to 0 if the format does not have that part. `data` is not
 * changed.
 */
lq_status lq_encode_sizes(const struct lq_encoding *encoding,
                          struct lq_buffer *parts,
                          struct lq_error **error);

/**
 * Encodes the row-major matrix at `values` (host memory, any alignment) on the CPU. The result is the same as with a
 * plan. `parts` is indexed by the `LQ_PART_` numbers, and trailing empty parts may be omitted. Each part must be at
 * least as large as `lq_encode_sizes` says, and must not overlap anything else. After a failure their contents are
 * unspecified.
 */
lq_status lq_encode(const struct lq_encoding *encoding,
                    const void *values,
                    const struct lq_buffer *parts,
                    size_t part_count,
                    struct lq_error **error);

/**
 * The inverse of `lq_encode`: decodes `parts` into the row-major matrix at `values` (host memory, any alignment), whose
 * type is `encoding->dtype`. Flags and importance have no effect. `parts` is as for `lq_encode`, but is only read. In the
 * ggml dialect an omitted tensor scale is 1, as in ggml's own NVFP4. `values` must not overlap anything else. A value
 * that is not finite in that type is an error, and after a failure `values` is unspecified.
 */
lq_status lq_decode(const struct lq_encoding *encoding,
                    const struct lq_buffer *parts,
                    size_t part_count,
                    void *values,
                    struct lq_error **error);

/**
 * The status that the failed call returned.
 */
lq_status lq_error_code(const struct lq_error *error);

/**
 * A message that names the tensor or file and the cause. Never null.
 */
const char *lq_error_message(const struct lq_error *error);

/**
 * The name of the tensor at fault, or null if the error is not about one.
 */
const char *lq_error_tensor(const struct lq_error *error);

/**
 * Frees an error.
 */
void lq_error_free(struct lq_error *error);

/**
 * Plans from the headers and markers of `input`: a safetensors or GGUF file, a shard index, or a folder
 * of shards. `options` may be null.
 */
lq_status lq_plan_file(const struct lq_context *context,
                       const char *input,
                       const char *options,
                       struct lq_report **report,
                       struct lq_error **error);

/**
 * Converts `input` to `output` in bounded memory. The output is written atomically, as a GGUF file if its name ends in
 * .gguf. Having nothing to convert is an error. `options`, `hooks` and `report` may be null.
 */
lq_status lq_convert_file(const struct lq_context *context,
                          const char *input,
                          const char *output,
                          const char *options,
                          const struct lq_hooks *hooks,
                          struct lq_report **report,
                          struct lq_error **error);

/**
 * Counts the formats and dtypes in `input`, and lists under "faults" anything that would load incorrectly. A fault
 * does not make the call fail. If `against` is the original model, each layer's error is measured too. `against` and
 * `hooks` may be null.
 */
lq_status lq_inspect_file(const char *input,
                          const char *against,
                          const struct lq_hooks *hooks,
                          struct lq_report **report,
                          struct lq_error **error);

/**
 * Finds all the files of a model, given any of its shards, their index or their folder. The JSON is {"files",
 * "metadata"}: the paths in order, and their merged header metadata. A missing shard, a tensor that is in two shards,
 * or an unfinished download is an error. A single unsharded file may be of any type, and its "metadata" is null.
 */
lq_status lq_model_files(const char *input,
                         struct lq_report **report,
                         struct lq_error **error);

/**
 * Like `lq_gguf_contents`, for a model that may be split. The JSON is {"parts", "metadata"}, and each part has a "path"
 * and "tensors".
 */
lq_status lq_gguf_parts(const char *input,
                        struct lq_report **report,
                        struct lq_error **error);

/**
 * Reads the header of a GGUF file, for a loader that maps it without `lq_table_open`. The JSON is {"tensors",
 * "metadata"}. Each tensor has a "name", "dtype", "shape" and "offset". Quantized tensors have the dtype U8, and also a
 * "decoded_shape". A table with these tensors and this metadata can be planned and converted. A split model is refused.
 */
lq_status lq_gguf_contents(const char *input,
                           struct lq_report **report,
                           struct lq_error **error);

/**
 * Decides what to convert, from names, shapes, dtypes and markers. It changes nothing.
 * `options` may be null.
 */
lq_status lq_plan_new(const struct lq_context *context,
                      const struct lq_table *table,
                      const char *options,
                      struct lq_plan **plan,
                      struct lq_error **error);

/**
 * Makes a revised plan after a step of `plan` has failed with `LQ_ERROR_INACCURATE`. The inaccurate layer gets another
 * format or is left unchanged, and under a budget other layers make up for the size.
 *
 * Every step of `plan` that has succeeded must be committed. `revised` has only the steps that are left, from index 0, and
 * its report covers the whole model. Free both plans. Tensor-parallel ranks must not revise, since their plans would differ.
 */
lq_status lq_plan_revise(const struct lq_context *context,
                         const struct lq_plan *plan,
                         struct lq_plan **revised,
                         struct lq_error **error);

/**
 * Frees a plan, and the GPU and pinned staging memory that its steps have used.
 */
void lq_plan_free(struct lq_plan *plan);

/**
 * The number of steps. Commit them in order.
 */
size_t lq_plan_step_count(const struct lq_plan *plan);

/**
 * The step at `index`, or null past the end. It lives as long as the plan.
 */
const struct lq_step *lq_plan_step(const struct lq_plan *plan, size_t index);

/**
 * The plan's report. It also has the error that was measured in the steps that have run so far,
 * with any warning about it, and says where they were encoded.
 */
lq_status lq_plan_report(const struct lq_plan *plan, struct lq_report **report, struct lq_error **error);

/**
 * Runs step `index` into your buffers, and commits nothing.
 *
 * `inputs` and `outputs` are in the order of the step's own lists, with data filled in. A BF16, F16 or F32 weight may
 * have a different one of those dtypes than was planned, for example after a merge. Outputs must be contiguous, and
 * every byte of them is written. They must not overlap each other or an input, except that a weight's codes may use
 * that weight's pointer if it is flagged `LQ_ENTRY_OVERWRITE`. After a failure the inputs are unchanged, and the
 * outputs are unspecified. After `LQ_ERROR_INACCURATE`, continue with `lq_plan_revise`. `hooks` may be null.
 */
lq_status lq_run_step(const struct lq_context *context,
                      const struct lq_plan *plan,
                      size_t index,
                      const struct lq_entry *inputs,
                      size_t input_count,
                      const struct lq_entry *outputs,
                      size_t output_count,
                      const struct lq_hooks *hooks,
                      struct lq_error **error);

/**
 * Returns how many steps from `first` on can be passed to one call of `lq_run_steps`. The result is 1 unless their
 * inputs and outputs are all on one GPU, and 0 past the end.
 */
size_t lq_plan_batch_len(const struct lq_plan *plan,
                         size_t first);

/**
 * Like `lq_run_step` for `count` steps from `first` on, with a single GPU synchronization. `inputs` and `outputs` are
 * the steps' lists concatenated. After a failure all outputs are unspecified.
 */
lq_status lq_run_steps(const struct lq_context *context,
                       const struct lq_plan *plan,
                       size_t first,
                       size_t count,
                       const struct lq_entry *inputs,
                       size_t input_count,
                       const struct lq_entry *outputs,
                       size_t output_count,
                       const struct lq_hooks *hooks,
                       struct lq_error **error);

/**
 * The report for people: a few lines on the result, its speed and quality, and any warnings. Never null.
 */
const char *lq_report_text(const struct lq_report *report);

/**
 * The text of `lq_report_text`, followed by what happened to each layer and why. Never null.
 */
const char *lq_report_details(const struct lq_report *report);

/**
 * The report as JSON. Never null. Later releases may add keys.
 *
 * A plan's report has these keys, among others:
 * - "engine", "recipe", "converted", "bytes_before", "bytes_after".
 * - "summary": the first lines of the text, as {"result", "speed", "quality", "calibration", "unquantized"}.
 * - "warnings" and "notes". Show the warnings to your user, because they say what may not load or compute as expected.
 *   The texts may change between releases, so programs should read "warning_codes", "note_codes" and "code".
 * - "layers": {"name", "format", "reason", "code"} for each matrix. "format" is null if the matrix is unchanged.
 * - "faster_format": if the result is slower, a format of the same bit width that is at least twice as fast.
 * - "expected_quality": "near-lossless", "high", "medium", "reduced" or "low".
 * - "speedup": how many times as fast the quantized layers run, if the option `measured` is set.
 * - "kept": the unquantized bytes, by reason code.
 * - "kept_quantized": {"layout", "bits", "layers", "is_fast"} for each layout of the layers that are skipped because
 *   they are already quantized.
 * - "error": the relative L2 error of the converted layers, as {"typical", "worst", "worst_layer"}.
 * - "profile": the number of calibrated ("guided"), uncalibrated ("lacking") and "smoothed" layers, and of recorded
 *   "tokens". Each calibrated layer has an "output_error": its expected error without ("plain") and with ("guided")
 *   calibration.
 * - "config" and "engines": for a serving engine, the quantization_config and the engines that can load the result.
 * - "left_out": after `lq_convert_file`, {"name", "reason"} for each input file that was not copied to the output.
 */
const char *lq_report_json(const struct lq_report *report);

/**
 * The number of layers that were, or would be, converted.
 */
size_t lq_report_converted(const struct lq_report *report);

/**
 * Frees a report.
 */
void lq_report_free(struct lq_report *report);

/**
 * Lists the GPUs without creating a CUDA context. The JSON is {"gpus": [{"ordinal", "name", "sm", "memory",
 * "native"}], "driver", "reason"}. A missing or failing driver is not an error: the list is empty, and "reason" says
 * why.
 */
lq_status lq_probe(struct lq_report **report,
                   struct lq_error **error);

/**
 * Lists the formats as [{"name", "aliases", "bits", "is_float", "size", "typical_error", "quality", "width_multiple",
 * "dialects", "marker", "automatic"}]. "size" is relative to BF16, and "typical_error" is the relative L2 error of trained weights.
 * "marker" is the format's name in ComfyUI, or null. "automatic" says whether `auto` or a budget may choose it.
 */
lq_status lq_formats(struct lq_report **report,
                     struct lq_error **error);

/**
 * With a null `name`, lists the built-in recipes as [{"name", "description"}]. Otherwise returns that recipe's JSON,
 * which you can use as a starting point for your own.
 */
lq_status lq_recipes(const char *name,
                     struct lq_report **report,
                     struct lq_error **error);

/**
 * Checks `count` entries and makes a table of them. Their data must stay valid and unchanged
 * until it is released, or the table is freed.
 */
lq_status lq_table_new(const struct lq_entry *entries,
                       size_t count,
                       struct lq_table **table,
                       struct lq_error **error);

/**
 * Makes a table of the model at `input`: a safetensors or GGUF file, any shard or part of a model, a shard index, or a
 * folder. The files are mapped read-only, and must not change while the table uses them. The entries have
 * `LQ_ENTRY_TABLE_OWNED`, and their data is valid until they leave the table.
 *
 * The table has the files' metadata. GGUF's numbers, booleans and arrays are written as JSON. A folder's config gives
 * the defaults of the options source_config and model_type.
 */
lq_status lq_table_open(const char *input,
                        struct lq_table **table,
                        struct lq_error **error);

/**
 * Frees a table, and the data that it allocated or mapped. Your own data is left alone.
 */
void lq_table_free(struct lq_table *table);

/**
 * The number of entries.
 */
size_t lq_table_count(const struct lq_table *table);

/**
 * The entry at `index`, or null past the end. It is valid until the table changes, and a
 * change may reorder the entries.
 */
const struct lq_entry *lq_table_entry(const struct lq_table *table, size_t index);

/**
 * The entry called `name`, or null. It is valid until the table changes.
 */
const struct lq_entry *lq_table_find(const struct lq_table *table, const char *name);

/**
 * Sets one key of the metadata, or deletes it if `value` is null. Pass in all of your file's
 * metadata before you plan: some files mark their quantized layers only there.
 */
lq_status lq_table_set_metadata(struct lq_table *table,
                                const char *key,
                                const char *value,
                                struct lq_error **error);

/**
 * The metadata's key and value at `index`, or two nulls past the end. They are valid until the
 * table changes.
 */
struct lq_pair lq_table_metadata(const struct lq_table *table, size_t index);

/**
 * Plans, runs and commits every step, rewriting `table`. Having nothing to convert is not an error, and the report
 * says why. After an error or a cancel, the table is still loadable with some layers converted, and a second call
 * finishes the job. `options`, `hooks` and `report` may be null.
 */
lq_status lq_quantize(const struct lq_context *context,
                      struct lq_table *table,
                      const char *options,
                      const struct lq_hooks *hooks,
                      struct lq_report **report,
                      struct lq_error **error);

/**
 * Sets `weight` to the table's weight at `index`, or to null past the end. It is valid until the table changes.
 *
 * Every entry is a weight, a part of one, or a marker. So a tensor that applies to a layer's input, such as
 * `pre_quant_scale`, is listed as a weight of its own. A damaged quantized layer is an error.
 */
lq_status lq_table_weight(const struct lq_table *table,
                          size_t index,
                          const struct lq_weight **weight,
                          struct lq_error **error);

/**
 * Like `lq_table_weight`, for the weight called `name`. It sets `weight` to null if there is none.
 */
lq_status lq_table_find_weight(const struct lq_table *table,
                               const char *name,
                               const struct lq_weight **weight,
                               struct lq_error **error);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* LOADQUANT_H */
