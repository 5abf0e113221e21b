//! A store's types and columns, as clients are told of them.

use hopfeed_proto as proto;
use hopfeed_store::frame::{FeatureEntry, Statistics, Stype, embedded_feature};
use hopfeed_store::manifest::{ColumnEntry, Manifest};
use hopfeed_store::ragged::START_WORDS;
use hopfeed_store::{IdKind, Store};

/// What `hopfeed info` prints and the action "describe" answers.
pub fn describe(name: &str, store: &Store) -> proto::GraphInfo {
    describe_manifest(name, &store.manifest)
}

/// It needs none of the store's files, which may be in a bucket.
pub fn describe_manifest(name: &str, manifest: &Manifest) -> proto::GraphInfo {
    let columns = |columns: &[ColumnEntry]| columns.iter().map(column_info).collect();
    proto::GraphInfo {
        name: name.into(),
        format_version: manifest.format_version,
        version: manifest.version,
        lineage: manifest.lineage(),
        behind: String::new(),
        later_version: 0,
        transforms: None,
        heterogeneous: manifest.heterogeneous,
        num_segments: manifest.segments.len() as u32,
        num_partitions: manifest.num_partitions as u32,
        bytes: (manifest.files()).fold(0, |sum, file| file.bytes.saturating_add(sum)),
        node_types: (manifest.node_types.iter())
            .map(|entry| proto::NodeTypeInfo {
                name: entry.name.clone(),
                num_nodes: entry.num_nodes(),
                digest: entry.digest(),
                columns: columns(&entry.columns),
                time_column: entry.time.clone().unwrap_or_default(),
                has_own_ids: entry.original_ids.is_some() || entry.first_id != 0,
                text_ids: (entry.original_ids.as_ref()).is_some_and(|ids| ids.kind == IdKind::Text),
            })
            .collect(),
        edge_types: (manifest.edge_types.iter())
            .map(|entry| proto::EdgeTypeInfo {
                name: entry.name(),
                num_edges: entry.num_edges(),
                num_ids: entry.num_edges(),
                digest: entry.digest.clone(),
                columns: columns(&entry.columns),
                undirected: entry.undirected,
                num_added_loops: entry.num_added_loops(),
                former_digest: entry.former_digest.clone().unwrap_or_default(),
                time_column: entry.time.clone().unwrap_or_default(),
                degree_histogram: entry.degree_histogram.clone(),
                max_degree: entry.max_degree,
                num_null_keys: entry.foreign_key.map(|key| key.num_null),
                num_dangling_keys: entry.foreign_key.map(|key| key.num_dangling),
            })
            .collect(),
    }
}

fn column_info(column: &ColumnEntry) -> proto::ColumnInfo {
    let mut info = proto::ColumnInfo {
        name: column.name.clone(),
        dtype: column.dtype.to_string(),
        row_shape: column.row_shape.clone(),
        digest: column.digest.clone(),
        split_size: column.num_true(),
        num_classes: column.num_classes,
        class_names: column.class_names.clone(),
        is_timestamp: column.is_timestamp,
        is_seconds: column.is_seconds,
        num_unreached: column.num_unreached,
        quantized: (column.quantized.iter().map(|of| of.dtype.to_string())).collect(),
        is_only_quantized: column.is_only_quantized(),
        ..Default::default()
    };
    if let Some(summary) = &column.summary {
        info.num_missing = summary.num_nan;
        info.range = summary.range.iter().flatten().cloned().collect();
    }
    if let (Some(values), [words]) = (&column.values, &mut info.row_shape[..]) {
        *words -= START_WORDS as u64;
        (info.dtype, info.num_values) = (
            values.dtype.to_string(),
            values.bounds.last().map(|end| end + values.num_appended),
        );
    }
    if let Some(frame) = &column.frame {
        info.stype = frame.stype.to_string();
        info.features = frame.features.iter().map(feature_info).collect();
    } else if let Some(name) = embedded_feature(&column.name).filter(|_| column.dtype.is_float()) {
        info.stype = Stype::Embedding.to_string();
        info.features.push(proto::FeatureInfo {
            name: name.into(),
            ..Default::default()
        });
    }
    info
}

fn feature_info(feature: &FeatureEntry) -> proto::FeatureInfo {
    let mut info = proto::FeatureInfo {
        name: feature.name.clone(),
        num_missing: feature.num_missing,
        ..Default::default()
    };
    match &feature.statistics {
        None => {}
        Some(Statistics::Numbers {
            mean,
            std,
            quantiles,
        }) => {
            (info.mean, info.std) = (Some(mean.0), Some(std.0));
            info.quantiles = quantiles.map(|quantile| quantile.0).into();
        }
        Some(Statistics::Times(times)) => info.times = times.into(),
        Some(Statistics::Categories {
            kind,
            names,
            counts,
        }) => {
            info.category_type = kind.to_string();
            (info.categories, info.counts) = (names.clone(), counts.clone());
        }
    }
    info
}
