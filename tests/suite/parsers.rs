//! Seeded properties of the parsers. `tests/fuzz` drives the same harness by coverage.

use std::io::Write;

use hopfeed_build::{Options, build};
use hopfeed_store::verify;
use rayon::prelude::*;
use tempfile::TempDir;

use crate::graphs::Random;
use crate::harness::{try_input, valid_inputs};

#[test]
fn damaged_files_are_refused_or_give_a_whole_store() {
    let pieces: [&[u8]; 12] = [
        b"\"",
        b"\n",
        b"\r",
        b",",
        b" ",
        b"#",
        b"0",
        b"-",
        b"9999999999",
        b"\xff",
        b"\0",
        b"..",
    ];
    for valid in valid_inputs() {
        assert!(try_input(&valid).is_some());
        let is_refused = |case: &u64| {
            let (random, mut input) = (&mut Random::new(*case), valid.clone());
            for _ in 0..=random.below(2) {
                let at = 1 + random.below(input.len() as u64) as usize;
                let end = (at + random.choose(&[0, 0, 1, 1, 3, 10_000])).min(input.len());
                let piece = random.choose(&pieces).iter().copied();
                input.splice(at..end, piece.take(random.choose(&[0, 10, 10])));
            }
            try_input(&input).is_none()
        };
        assert!((0..150).into_par_iter().filter(is_refused).count() > 50);
    }
}

/// The long cases pass the reader's buffer, and the marks from which later tasks start.
#[test]
fn any_id_survives_any_dialect() {
    for (case, rows) in (0..40)
        .map(|case| (case, 30))
        .chain([(40, 300_000), (41, 300_000)])
    {
        let (random, folder) = (&mut Random::new(case), TempDir::new().unwrap());
        let (delimiter, ending) = (
            random.choose(&[",", "\t", ";", " "]),
            random.choose(&["\n", "\r\n", "\r"]),
        );
        let letters = [
            "", "", "", "é", "\"", ",", ";", " ", "\t", "#", "\n", "\r\n",
        ];
        let mut ids = Vec::new();
        let mut text = format!(
            "{}id{delimiter}value{ending}",
            random.choose(&["", "\u{feff}"])
        );
        for row in 0..rows {
            let id = format!(
                "{}n{}{row}",
                random.choose(&["", "", "%"]),
                random.choose(&letters)
            );
            let is_plain = id.chars().all(char::is_alphanumeric) && random.below(2) == 0;
            let cell = if is_plain {
                id.clone()
            } else {
                format!("\"{}\"", id.replace('"', "\"\""))
            };
            let extra = random.choose(&["", "", "", "", "# a \"note", "%"]);
            text += &format!(
                "{cell}{delimiter}{row}{ending}{extra}{}",
                if extra.is_empty() { "" } else { ending }
            );
            ids.push(id);
        }
        let mut file = std::fs::File::create(folder.path().join("nodes")).unwrap();
        match case % 4 {
            2 => zstd::stream::copy_encode(text.as_bytes(), file, 1).unwrap(),
            3 => flate2::write::GzEncoder::new(file, Default::default())
                .write_all(text.as_bytes())
                .unwrap(),
            _ => file.write_all(text.as_bytes()).unwrap(),
        }
        let path = folder.path().join("graph.toml");
        std::fs::write(&path, "nodes.n = { file = 'nodes', columns.x = 'value' }").unwrap();
        let spec = hopfeed_build::read_spec(&path).unwrap();
        let built = build(&spec, &folder.path().join("g"), &Options::default());
        built.unwrap_or_else(|error| panic!("case {case}: {error}"));

        let nodes = verify(&folder.path().join("g"))
            .unwrap()
            .node_types
            .remove(0);
        assert!(
            (0..nodes.count)
                .map(|node| nodes.original_ids.id(node))
                .eq(ids),
            "case {case}"
        );
        assert!(
            bytemuck::cast_slice::<_, i64>(nodes.columns[0].rows.part(0))
                .iter()
                .copied()
                .eq(0..rows)
        );
    }
}
