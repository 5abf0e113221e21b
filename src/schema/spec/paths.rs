//! Every path that a spec holds, so that a build can put local copies in place of URLs.

use std::path::PathBuf;

use super::{Files, Spec};

impl Spec {
    pub fn paths_mut(&mut self) -> Vec<&mut PathBuf> {
        let of_nodes =
            (self.nodes.values_mut()).map(|of| (&mut of.file, &mut of.columns, &mut of.split));
        let of_edges =
            (self.edges.values_mut()).map(|of| (&mut of.file, &mut of.columns, &mut of.split));
        let mut paths = Vec::new();
        for (own, columns, split) in of_nodes.chain(of_edges) {
            let of_columns = (columns.values_mut()).flat_map(|of| [&mut of.file, &mut of.id_file]);
            for files in of_columns.chain([own]).flatten() {
                match files {
                    Files::One(path) => paths.push(path),
                    Files::List(list) => paths.extend(list),
                    Files::BySplit(by_split) => paths.extend(by_split.values_mut()),
                }
            }
            paths.extend(split.files.values_mut());
        }
        paths
    }
}
