#![no_main]

use pvisor_fuzz::vsock::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.start(), |bytes: &[u8]| {
    (TARGET.run)(bytes);
});
