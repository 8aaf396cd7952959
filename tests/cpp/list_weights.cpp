// Opens a model, converts it if options are given, and prints its weights and metadata with tabs between the fields.
#include <iostream>
#include <loadquant.hpp>

int main(int argc, char **argv) try {
    loadquant::Table table = loadquant::Table::open(argv[1]);
    loadquant::Hooks hooks;
    hooks.release = [](const lq_entry &) { throw std::logic_error("mapped data is not the caller's to free"); };
    for (int index = 2; index < argc; index++) loadquant::Context().quantize(table, argv[index], hooks);
    for (const loadquant::Weight &weight : table.weights()) {
        const auto *bytes = static_cast<const unsigned char *>(weight.codes().data);
        uint64_t sum = 0;
        for (uint64_t index = 0; index < weight.codes().byte_len; index++) sum += bytes[index];
        std::cout << "weight\t" << weight.name << '\t' << weight.format << '\t' << weight.ggml_type << '\t' << sum;
        for (int64_t size : table.weight(weight.name).shape) std::cout << '\t' << size;
        std::cout << '\n';
    }
    for (const auto &[key, value] : table.metadata()) std::cout << "metadata\t" << key << '\t' << value << '\n';
} catch (const loadquant::Error &error) {
    std::cerr << error.what() << '\n';
    return error.code();
}
