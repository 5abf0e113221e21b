//! Reduces a batch to a digest of its tensors, which does not depend on how they travelled.

use hopfeed_client::Batch;
use hopfeed_proto::{Footer, to_json};
use xxhash_rust::xxh3::Xxh3Default;

pub(super) struct Digested {
    pub digest: u64,
    pub bytes: u64,
    pub nodes: u64,
    pub edges: u64,
    pub footer: Footer,
}

pub(super) fn digest(batch: &Batch) -> Digested {
    let mut hash = Xxh3Default::new();
    hash.update(&to_json(&batch.header));
    for tensor in &batch.tensors {
        let field = &tensor.field;
        hash.update(&to_json(&(&field.owner, &field.name, field.dtype)));
        hash.update(&tensor.values);
    }
    Digested {
        digest: hash.digest(),
        bytes: batch.bytes,
        nodes: batch.num_nodes(),
        edges: batch.num_edges(),
        footer: batch.footer,
    }
}
