//! Leaves rows that lie at several shards out of a reply, and tells the client how to fetch them.

use arrow_buffer::Buffer;
use bytes::Bytes;
use hopfeed_proto::packing::Packed;
use hopfeed_proto::{self as proto, Header};
use hopfeed_store::Dtype;
use indexmap::IndexMap;

use super::{ColumnRows, RowChoice, Source, Tensor};
use crate::index::UPLOADED_PREFIX;

/// Relaying fewer rows costs less than the client's round trip to the owners.
const LEAST_BYTES: usize = 64 << 10;
/// The client's requests have to hold the rows' numbers.
const MOST_LIST_BYTES: usize = proto::MAX_REQUEST_BYTES / 4;

/// Tensors that have the same rows share this list of them.
fn list_of(tensor: &Tensor) -> Option<(&ColumnRows, &Buffer, Dtype)> {
    let Source::Rows(rows) = &tensor.source else {
        return None;
    };
    // An owner may lack a column that a client has uploaded.
    let is_stored = !rows.column.name.starts_with(UPLOADED_PREFIX);
    match &rows.choice {
        // The owners do not have a request's own rows.
        _ if rows.graph.beneath.is_some() => None,
        _ if !tensor.is_fetched() || !is_stored || tensor.bytes() == 0 => None,
        RowChoice::Nodes(numbers) => Some((rows, numbers.inner(), Dtype::Uint32)),
        // The client's request to an owner has no transforms.
        RowChoice::Edges(_) if rows.graph.derived_from.is_some() => None,
        RowChoice::Edges(positions) => Some((rows, positions.inner(), Dtype::Uint64)),
        RowChoice::Sums(..) | RowChoice::Reduced(..) => None,
    }
}

fn wanted(rows: &ColumnRows) -> proto::WantedColumn {
    // An owner may not have been restarted since the store got its copy.
    let levels = rows.codec.as_ref().and_then(|of| of.levels.as_ref());
    let table = levels.map_or(&[][..], |levels| levels.table());
    proto::WantedColumn {
        name: rows.column.name.clone(),
        transfer_dtype: (rows.codec.iter().map(|of| of.quantization.to_string())).collect(),
        levels: Bytes::copy_from_slice(bytemuck::cast_slice(table)),
    }
}

/// Fills the header's `referrals` and `digests`. It must come before the tensors are packed.
pub fn refer(tensors: &mut [Tensor], header: &mut Header) {
    let mut by_list: IndexMap<_, Vec<usize>> = IndexMap::new();
    for (index, tensor) in tensors.iter().enumerate() {
        if let Some((_, list, _)) = list_of(tensor) {
            (by_list.entry((list.as_ptr(), list.len())).or_default()).push(index);
        }
    }
    let bytes: usize = (by_list.values().flatten().map(|&at| tensors[at].bytes())).sum();
    let list_bytes: usize = by_list.keys().map(|(_, bytes)| bytes).sum();
    if bytes < LEAST_BYTES || list_bytes > MOST_LIST_BYTES {
        return;
    }
    for referred in by_list.into_values() {
        let referral = refer_list(tensors, &referred, header);
        header.referrals.push(referral);
    }
}

fn refer_list(tensors: &mut [Tensor], referred: &[usize], header: &mut Header) -> proto::Referral {
    let all_rows = Vec::from_iter(referred.iter().filter_map(|&at| list_of(&tensors[at])));
    let (first, list, dtype) = all_rows[0];
    let sharding = first.column.rows.sharding().expect("they are not local");
    let (type_name, owners) = (&sharding.name.owner, &sharding.owners);
    let names = (all_rows.iter()).map(|(of, ..)| format!("{type_name}/{}", of.column.name));
    for name in names.chain([type_name.clone()]) {
        let digest = first.graph.digests[&name].clone();
        header.digests.insert(name, digest);
    }
    header.version = first.graph.manifest.version;
    let is_the_list = |tensor: &Tensor| match &tensor.source {
        Source::Ready(lists) => matches!(&lists[..], [own] if own.ptr_eq(list)),
        _ => false,
    };
    let sent_list = tensors.iter().position(is_the_list);
    let mut packed = Packed::default();
    if sent_list.is_none() {
        (packed.push(dtype, list)).expect("no graph has 2^56 rows");
    }
    let referral = proto::Referral {
        type_name: type_name.clone(),
        columns: all_rows.iter().map(|(rows, ..)| wanted(rows)).collect(),
        tensors: referred.iter().map(|&at| at as u32).collect(),
        list: sent_list.unwrap_or(referred[0]) as u32,
        ends: (0..owners.shard.count)
            .map(|of| owners.range(of).end)
            .collect(),
    };
    for &index in referred {
        let scales = Some(index + 1).filter(|&at| tensors.get(at).is_some_and(Tensor::is_scales));
        for index in [index].into_iter().chain(scales) {
            let shape = &mut header.shapes[index];
            shape.runs = tensors[index].replace_by(std::mem::take(&mut packed));
            shape.is_referred = true;
        }
    }
    referral
}
