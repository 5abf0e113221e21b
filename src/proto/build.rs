//! Compiles the messages of `proto/` to Rust types with proto3 JSON. protox stands in for `protoc`.

use std::fs;
use std::path::Path;

use prost::Message;

const FOLDER: &str = "../../proto";
const FILES: [&str; 3] = [
    "hopfeed/v1/request.proto",
    "hopfeed/v1/reply.proto",
    "hopfeed/v1/table.proto",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={FOLDER}");
    // Sorted maps make the same request the same bytes.
    let descriptors = protox::compile(FILES, [FOLDER])?;
    pbjson_build::Builder::new()
        .register_descriptors(&descriptors.encode_to_vec())?
        .preserve_proto_field_names()
        .btree_map(["."])
        .build(&[".hopfeed"])?;
    let path = Path::new(&std::env::var("OUT_DIR")?).join("hopfeed.v1.serde.rs");
    let code = fs::read_to_string(&path)?;
    let theirs = "::pbjson::private::NumberDeserialize";
    fs::write(path, code.replace(theirs, "crate::number::Number"))?;
    prost_build::Config::new()
        .btree_map(["."])
        .bytes(["."])
        .compile_fds(descriptors)?;
    Ok(())
}
