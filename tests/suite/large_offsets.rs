//! Positions and ids past 32 bits, in a store written by hand as sparse files.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use hopfeed_engine::pipeline::Settings;
use hopfeed_store::Store;
use serde_json::{Value, json};
use tempfile::TempDir;
use tonic::Code;

use crate::serving::Served;

const NODES: u64 = 5_000_001;

/// A file of `bytes` zeros, apart from `content` at its end.
fn sparse(folder: &Path, name: &str, bytes: u64, content: &[u8]) -> Value {
    let file = File::create(folder.join(name)).unwrap();
    file.write_all_at(content, bytes - content.len() as u64)
        .unwrap();
    json!([{"path": name, "bytes": bytes, "checksum": ""}])
}

#[test]
fn edges_behind_a_vast_hub_and_rows_past_four_gigabytes() {
    // The second-last node is the hub. The last has two in-edges, and row 5,000,000.
    for hub_degree in [(1u64 << 31) - 1, (1 << 32) + 5] {
        let temporary = TempDir::new().unwrap();
        let (folder, edges) = (temporary.path(), hub_degree + 2);
        let offsets: [u64; 3] = [0, hub_degree, edges];
        let records: [u32; 6] = [3, 7, 1, 4, 9, 0];
        let column = |name: &str, row_bytes: u64, rows: u64, tail: &[u8]| {
            let parts = sparse(folder, name, rows * row_bytes, tail);
            json!([{"name": name, "dtype": "uint8", "row_shape": [row_bytes], "digest": "", "parts": parts}])
        };
        let manifest = json!({
            "format_version": 1,
            "num_partitions": 1,
            "node_types": [{"name": "n", "bounds": [0, NODES], "columns": column("x", 1_024, NODES, &[42; 1_024])}],
            "edge_types": [{
                "source": "n", "relation": "to", "target": "n", "bounds": [0, edges],
                "undirected": false, "num_ids": edges, "id_dtype": "uint64", "digest": "",
                "offsets": sparse(folder, "offsets", 8 * (NODES + 1), bytemuck::cast_slice(&offsets)),
                "edges": sparse(folder, "edges", 12 * edges, bytemuck::cast_slice(&records)),
                "columns": column("w", 1, edges, &[5, 6]),
            }],
        });
        fs::write(folder.join("manifest.json"), manifest.to_string()).unwrap();
        assert_eq!(
            fs::metadata(folder.join("x")).unwrap().len(),
            5_120_000_000 + 1_024
        );

        let served = Served::store(Store::open_unchecked(folder).unwrap(), Settings::default());
        let sample = |seed: u64, fanout: i64| {
            served.get(&json!({"sample": {"seeds": {"ids": [seed]}, "fanout": [fanout]}}))
        };
        let batch = sample(NODES - 1, -1).unwrap();
        assert_eq!(batch.get::<u32>("n/n_id"), [5_000_000, 3, 4]);
        assert_eq!(batch.get::<u64>("n/to/n/e_id"), [(1 << 32) + 7, 9]);
        assert_eq!(batch.get::<u8>("n/to/n/w"), [5, 6]);
        assert_eq!(batch.get::<u8>("n/x")[1_023..1_025], [42, 0]);

        let rules = json!({"": {"exclude_links": true}});
        let seeds = json!({"edge_type": "", "ids": [3], "target_ids": [NODES - 1]});
        let negatives = json!({"amount": 1, "triplet": true, "strict": true});
        let links = json!({"seeds": seeds, "fanout": [-1], "edge_rules": rules, "negatives": negatives, "layout": "BIDIRECTIONAL"});
        let batch = served.get(&json!({"sample": links})).unwrap();
        assert_eq!(batch.get::<u64>("n/to/n/e_id"), [9, 9]);
        assert_eq!(batch.get::<u8>("n/to/n/w"), [6, 6]);

        assert_eq!(
            sample(NODES - 2, 3).unwrap().shape("n/to/n/edge_index"),
            [2, 3]
        );
        assert_eq!(
            sample(NODES - 2, -1).unwrap_err().code(),
            Code::ResourceExhausted
        );
    }
}
