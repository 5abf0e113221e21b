//! An `.npz` file of an OGB folder.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::PathBuf;

use hopfeed_store::Dtype;
use npyz::{DType, NpyFile, TypeChar};
use zip::ZipArchive;

use super::ogb::{of_the_one_graph, parse_count};
use crate::BuildError;
use crate::spec::ColumnSpec;

pub struct Archive {
    pub path: PathBuf,
    pub keys: Vec<String>,
    zip: ZipArchive<BufReader<File>>,
}

impl Archive {
    pub fn open(path: PathBuf) -> Result<Self, BuildError> {
        let damaged = |cause| {
            let problem = format!("not a whole .npz file ({cause}); download or save it again");
            BuildError::file(&path, problem)
        };
        let file = File::open(&path).map_err(BuildError::reading(&path))?;
        let zip = ZipArchive::new(BufReader::new(file)).map_err(damaged)?;
        let mut keys = Vec::new();
        for name in zip.file_names() {
            let name = name.map_err(damaged)?;
            keys.push(name.strip_suffix(".npy").unwrap_or(&name).to_owned());
        }
        keys.sort();
        Ok(Self { path, keys, zip })
    }

    pub fn count(&mut self, key: &str) -> Result<u64, BuildError> {
        let mut first_two = || -> io::Result<Vec<i64>> {
            match NpyFile::new(self.zip.by_name(&format!("{key}.npy"))?)?.try_data::<i64>() {
                Ok(values) => values.take(2).collect(),
                Err(array) => {
                    let values = array.data::<i32>().map_err(io::Error::other)?;
                    values.take(2).map(|value| value.map(i64::from)).collect()
                }
            }
        };
        let path = self.path.join(key);
        let counts = first_two().map_err(|cause| {
            BuildError::file(&path, format!("{cause}; save the count there as int64"))
        })?;
        parse_count(&path, &of_the_one_graph(&path, counts)?.to_string())
    }

    /// OGB's loader makes classes int64, and labels with a NaN or a fraction float32.
    pub fn labels(&mut self, key: &str) -> Result<ColumnSpec, BuildError> {
        fn are_whole<T: Into<f64>>(
            values: impl Iterator<Item = io::Result<T>>,
        ) -> io::Result<bool> {
            let mut wholes = values.map(|value| value.map(|value| value.into().fract() == 0.0));
            wholes
                .find(|whole| !matches!(whole, Ok(true)))
                .unwrap_or(Ok(true))
        }
        let mut dtype = || -> io::Result<Option<Dtype>> {
            let array = NpyFile::new(BufReader::new(self.zip.by_name(&format!("{key}.npy"))?))?;
            let DType::Plain(plain) = array.dtype() else {
                return Ok(None);
            };
            let are_classes = match (plain.type_char(), plain.size_field()) {
                (TypeChar::Float, 4) => are_whole(array.data::<f32>().map_err(io::Error::other)?)?,
                (TypeChar::Float, 8) => are_whole(array.data::<f64>().map_err(io::Error::other)?)?,
                (kind, _) => kind != TypeChar::Float,
            };
            Ok(Some(if are_classes {
                Dtype::Int64
            } else {
                Dtype::Float32
            }))
        };
        let path = self.path.join(key);
        let dtype = dtype().map_err(|cause| {
            BuildError::file(
                &path,
                format!("{cause}; save the labels there with numpy.savez"),
            )
        })?;
        Ok(ColumnSpec {
            dtype,
            ..ColumnSpec::of_file(path)
        })
    }
}
