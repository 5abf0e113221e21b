//! A tensor of a reply, and the list column that stands for it in the Arrow schema.

use std::collections::HashMap;

use arrow_schema::{DataType, Schema};
use hopfeed_store::Dtype;
use hopfeed_store::quantization::Quantization;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    /// The name of a node type or an edge type.
    pub owner: String,
    pub name: String,
    /// As it travels.
    pub dtype: Dtype,
    /// It has -1 for the count of nodes or edges.
    pub shape: Vec<i64>,
    pub quantized: Option<Quantized>,
}

/// What a tensor of codes stands for. The levels of int4 come in the tensor before it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Quantized {
    pub quantization: Quantization,
    /// What it was before.
    pub wide_dtype: Dtype,
    pub wide_shape: Vec<i64>,
}

impl Field {
    /// Whether a float32 tensor of scales follows it.
    pub fn has_scales(&self) -> bool {
        self.quantized
            .as_ref()
            .is_some_and(|of| of.quantization.has_scales())
    }

    pub fn has_levels(&self) -> bool {
        (self.quantized.as_ref()).is_some_and(|of| of.quantization == Quantization::Int4)
    }

    pub fn from_arrow(field: &arrow_schema::Field) -> Option<Self> {
        let metadata = field.metadata();
        let (dtype, shape) = (metadata.get("dtype")?.parse().ok()?, metadata.get("shape")?);
        let quantized = match metadata.get("wide_dtype") {
            Some(wide_dtype) => Some(Quantized {
                quantization: Quantization::of_codes(dtype)?,
                wide_dtype: wide_dtype.parse().ok()?,
                wide_shape: serde_json::from_str(metadata.get("wide_shape").unwrap_or(shape))
                    .ok()?,
            }),
            None => None,
        };
        Some(Self {
            owner: (metadata.get("node_type").or(metadata.get("edge_type")))?.clone(),
            name: metadata.get("name")?.clone(),
            dtype,
            shape: serde_json::from_str(shape).ok()?,
            quantized,
        })
    }

    fn to_arrow(&self, is_plain: bool) -> arrow_schema::Field {
        let Self { owner, name, .. } = self;
        let kind = match owner.contains('/') {
            true => "edge_type",
            false => "node_type",
        };
        let mut metadata = HashMap::from([
            (kind.to_owned(), owner.clone()),
            ("name".to_owned(), name.clone()),
            ("dtype".to_owned(), self.dtype.to_string()),
            ("shape".to_owned(), format!("{:?}", self.shape)),
        ]);
        if let Some(quantized) = &self.quantized {
            metadata.insert("wide_dtype".into(), quantized.wide_dtype.to_string());
            if self.has_levels() {
                metadata.insert("wide_shape".into(), format!("{:?}", quantized.wide_shape));
            }
        }
        let label = match is_plain {
            true => name.clone(),
            false => format!("{owner}/{name}"),
        };
        let item = arrow_schema::Field::new_list_field(arrow_type(self.dtype), false);
        arrow_schema::Field::new_list(label, item, false).with_metadata(metadata)
    }
}

/// In a plain graph, the columns are named without their types.
pub fn arrow_schema(fields: &[Field], is_plain: bool) -> Schema {
    Schema::new(Vec::from_iter(
        fields.iter().map(|field| field.to_arrow(is_plain)),
    ))
}

pub fn arrow_type(dtype: Dtype) -> DataType {
    match dtype {
        // Arrow packs its booleans into bits, which neither the store nor torch does.
        Dtype::Bool | Dtype::Uint8 => DataType::UInt8,
        // Arrow has no bfloat16, so its bits travel.
        Dtype::Bfloat16 | Dtype::Uint16 => DataType::UInt16,
        Dtype::Uint32 => DataType::UInt32,
        Dtype::Uint64 => DataType::UInt64,
        Dtype::Int8 => DataType::Int8,
        Dtype::Int16 => DataType::Int16,
        Dtype::Int32 => DataType::Int32,
        Dtype::Int64 => DataType::Int64,
        Dtype::Float16 => DataType::Float16,
        Dtype::Float32 => DataType::Float32,
        Dtype::Float64 => DataType::Float64,
    }
}
