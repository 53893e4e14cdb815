//! Compiles `proto/a2a.proto` into the descriptors that the gRPC binding works from.

use std::error::Error;
use std::path::Path;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=proto");
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_imports(true).open_file("a2a.proto")?;
    let path = Path::new(&std::env::var("OUT_DIR")?).join("a2a.bin");
    Ok(std::fs::write(path, compiler.encode_file_descriptor_set())?)
}
