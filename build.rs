//! Compiles `proto/` to Rust types with proto3 JSON. protox stands in for `protoc`.

use std::path::Path;

use prost::Message;

const FILES: [&str; 4] = [
    "hopfeed/v1/request.proto",
    "hopfeed/v1/reply.proto",
    "hopfeed/v1/table.proto",
    "hopfeed/v1/admin.proto",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let reflected = protox::compile(FILES.iter().chain(&["flight_subset.proto"]), ["proto"])?;
    let path = Path::new(&std::env::var("OUT_DIR")?).join("descriptors.bin");
    std::fs::write(path, reflected.encode_to_vec())?;

    // Sorted maps make the same request the same bytes.
    let descriptors = protox::compile(FILES, ["proto"])?;
    pbjson_build::Builder::new()
        .register_descriptors(&descriptors.encode_to_vec())?
        .preserve_proto_field_names()
        .btree_map(["."])
        .build(&[".hopfeed"])?;
    tonic_prost_build::configure()
        .btree_map(".")
        .compile_fds(descriptors)?;
    Ok(())
}
