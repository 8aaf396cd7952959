// A minimal model loader for the examples: memory-maps an unquantized safetensors file and describes its tensors.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <loadquant.hpp>
#include <nlohmann/json.hpp>

struct Checkpoint {
    std::shared_ptr<void> mapping;
    std::vector<loadquant::Entry> entries;
    std::map<std::string, std::string> metadata;

    explicit Checkpoint(const std::string &path) {
        const uint64_t size = std::filesystem::file_size(path);
        const int file = open(path.c_str(), O_RDONLY);
        void *address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
        close(file);
        if (address == MAP_FAILED) throw std::runtime_error(path + ": it cannot be mapped");
        mapping.reset(address, [size](void *start) { munmap(start, size); });

        uint64_t header_len = 0;
        if (size >= 8) std::memcpy(&header_len, address, 8);
        if (size < 8 || header_len > size - 8) throw std::runtime_error(path + ": it is not a safetensors file");
        const char *text = static_cast<const char *>(address) + 8, *data = text + header_len;

        const std::map<std::string, lq_dtype> dtypes = {
            {"BF16", LQ_DTYPE_BF16}, {"F16", LQ_DTYPE_F16}, {"F32", LQ_DTYPE_F32}};
        const nlohmann::json header = nlohmann::json::parse(text, data);
        for (const auto &[name, fields] : header.items()) {
            if (name == "__metadata__") {
                fields.get_to(metadata);
                continue;
            }
            const uint64_t begin = fields.at("data_offsets").at(0), end = fields.at("data_offsets").at(1);
            if (begin > end || end > size - 8 - header_len) throw std::runtime_error(name + ": the file is cut short");
            const auto dtype = dtypes.find(fields.at("dtype").get<std::string>());
            if (dtype == dtypes.end()) throw std::runtime_error(name + ": it is not BF16, F16 or F32");
            const auto shape = fields.at("shape").get<std::vector<int64_t>>();
            entries.push_back({name, dtype->second, shape, data + begin, end - begin});
        }
    }
};
