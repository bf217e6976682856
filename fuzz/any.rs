//! Fuzzes the target that `POPQ_FUZZ_TARGET` names, and first puts its samples in `POPQ_FUZZ_CORPUS`.
#![no_main]

use std::{env, fs, path::Path, sync::LazyLock};

use popq_sim::fuzz::{self, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| match env::var("POPQ_FUZZ_TARGET").as_deref() {
    Ok("frame") => fuzz::FRAME,
    Ok("receipt") => fuzz::RECEIPT,
    Ok("filter") => fuzz::FILTER,
    Ok("row") => fuzz::ROW,
    Ok("log") => fuzz::LOG,
    _ => panic!("POPQ_FUZZ_TARGET must be frame, receipt, filter, row or log"),
});

fn write_samples() {
    let Some(corpus) = env::var_os("POPQ_FUZZ_CORPUS") else { return };
    for (number, sample) in (TARGET.samples)().into_iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("sample-{number}")), sample)
            .expect("the corpus is a folder");
    }
}

libfuzzer_sys::fuzz_target!(init: write_samples(), |input: &[u8]| (TARGET.check)(input));
