//! Compiles the operators' service, and the descriptors that reflection hands out.

use std::path::Path;

use prost::Message;

const FOLDER: &str = "../../proto";
const ADMIN: &str = "hopfeed/v1/admin.proto";
const REFLECTED: [&str; 5] = [
    "hopfeed/v1/request.proto",
    "hopfeed/v1/reply.proto",
    "hopfeed/v1/table.proto",
    ADMIN,
    "flight_subset.proto",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={FOLDER}");
    let path = Path::new(&std::env::var("OUT_DIR")?).join("descriptors.bin");
    std::fs::write(path, protox::compile(REFLECTED, [FOLDER])?.encode_to_vec())?;
    tonic_prost_build::configure()
        .btree_map(".")
        .compile_fds(protox::compile([ADMIN], [FOLDER])?)?;
    Ok(())
}
