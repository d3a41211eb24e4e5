//! Safetensors files: read and written a chunk at a time, so their size is no matter.

mod header;
mod load;
mod report;
mod save;
mod state_dict;

use std::fmt::Display;
use std::path::Path;

pub use header::StoredTensor;
pub use load::WeightFiles;
pub use report::{LoadReport, ShapeMismatch};
use safetensors::Dtype;
pub(crate) use save::save_with_metadata;
pub use save::{save_safetensors, save_safetensors_with};
pub use state_dict::LoadOptions;
pub(crate) use state_dict::load_state_dict;
use tensor_core::{DType, Error, ErrorKind};

const DTYPES: [(DType, Dtype); 11] = [
    (DType::F64, Dtype::F64),
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::I64, Dtype::I64),
    (DType::I32, Dtype::I32),
    (DType::U32, Dtype::U32),
    (DType::I16, Dtype::I16),
    (DType::I8, Dtype::I8),
    (DType::U8, Dtype::U8),
    (DType::Bool, Dtype::BOOL),
];

pub(crate) fn file_error(path: &Path, what: impl Display) -> Error {
    Error::new(ErrorKind::Io, format!("{}: {what}", path.display()))
}
