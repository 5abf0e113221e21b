//! The libFuzzer target: `make fuzz`.

#![no_main]

mod harness;
mod tickets;

libfuzzer_sys::fuzz_target!(
    init: {
        let corpus = std::env::var_os("HOPFEED_FUZZ_CORPUS").expect("`make fuzz` sets it");
        let valid = [harness::valid_inputs(), tickets::valid_inputs()].concat();
        for (index, input) in valid.iter().enumerate() {
            std::fs::write(std::path::Path::new(&corpus).join(format!("valid{index}")), input).unwrap();
        }
    },
    |input: &[u8]| match input {
        [choice, ..] if *choice >= tickets::FIRST_CHOICE => drop(tickets::try_input(input)),
        _ => drop(harness::try_input(input)),
    }
);
