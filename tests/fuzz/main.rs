//! The entry for libFuzzer, which `scripts/fuzz` builds. `RELAY_FUZZ_TARGET` names the target.

#![cfg_attr(fuzzing, no_main)]

#[cfg(not(fuzzing))]
fn main() -> Result<(), &'static str> {
    Err("run scripts/fuzz")
}

#[cfg(fuzzing)]
mod fuzzer {
    use std::env::{var, var_os};
    use std::path::Path;
    use std::sync::LazyLock;

    use dsh_relay::fuzz::{TARGETS, Target};

    const FIRST_INPUTS: u64 = 300;

    static TARGET: LazyLock<&Target> = LazyLock::new(|| {
        let name = var("RELAY_FUZZ_TARGET").unwrap_or_default();
        TARGETS.iter().find(|target| target.name == name).expect("there is no such target")
    });

    /// Without a target it lists them. With one, it puts the first inputs into `RELAY_FUZZ_CORPUS`.
    fn prepare() {
        if var_os("RELAY_FUZZ_TARGET").is_none() {
            TARGETS.iter().for_each(|target| println!("{}", target.name));
            std::process::exit(0);
        }
        let Some(corpus) = var_os("RELAY_FUZZ_CORPUS") else { return };
        for seed in 0..FIRST_INPUTS {
            let path = Path::new(&corpus).join(format!("seed-{seed}"));
            std::fs::write(path, TARGET.input(seed)).expect("cannot write the corpus");
        }
    }

    libfuzzer_sys::fuzz_target!(init: prepare(), |input: &[u8]| {
        TARGET.run(input);
    });
}
