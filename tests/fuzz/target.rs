//! The libFuzzer target: `make fuzz`.

#![no_main]

mod harness;

libfuzzer_sys::fuzz_target!(
    init: {
        let corpus = std::env::var_os("HOPFEED_FUZZ_CORPUS").expect("`make fuzz` sets it");
        for (index, input) in harness::valid_inputs().iter().enumerate() {
            std::fs::write(std::path::Path::new(&corpus).join(format!("valid{index}")), input).unwrap();
        }
    },
    |input: &[u8]| {
        harness::try_input(input);
    }
);
