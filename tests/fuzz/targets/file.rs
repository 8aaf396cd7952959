#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| loadquant_fuzz::file(input));
