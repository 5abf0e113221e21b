//! Compiles `proto/` to Rust types with proto3 JSON. protox stands in for `protoc`.

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = ["hopfeed/v1/request.proto", "hopfeed/v1/reply.proto"];
    let descriptors = protox::compile(files, ["proto"])?;

    // Sorted maps make the same request the same bytes.
    pbjson_build::Builder::new()
        .register_descriptors(&descriptors.encode_to_vec())?
        .preserve_proto_field_names()
        .btree_map(["."])
        .build(&[".hopfeed"])?;
    prost_build::Config::new()
        .btree_map(["."])
        .compile_fds(descriptors)?;
    Ok(())
}
