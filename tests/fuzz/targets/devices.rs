#![no_main]

use pvisor_fuzz::devices::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.start(), |bytes: &[u8]| {
    (TARGET.run)(bytes);
});
