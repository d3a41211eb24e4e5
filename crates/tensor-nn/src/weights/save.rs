//! Writes tensors to a safetensors file.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::io::{BufWriter, Write};
use std::path::Path;

use safetensors::tensor::{Metadata, TensorInfo};
use tensor_core::{Error, Result, Tensor, TensorSpec};

use super::{DTYPES, file_error};

/// Writes named tensors, from any devices, to the safetensors file `path`.
///
/// The file is replaced only once the new one is whole, so a failure loses nothing.
pub fn save_safetensors<'a>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl Into<String>, &'a Tensor)>,
) -> Result<()> {
    let tensors = tensors.into_iter().map(|(name, tensor)| (name.into(), tensor.detach()));
    save_with_metadata(path.as_ref(), tensors.collect(), &[])
}

/// As [`save_safetensors`], for tensors that should not all exist at once. `make` is asked for each
/// by its place in `specs`, and that is dropped once it is written.
pub fn save_safetensors_with(
    path: impl AsRef<Path>,
    specs: impl IntoIterator<Item = (String, TensorSpec)>,
    make: impl FnMut(usize) -> Result<Tensor>,
) -> Result<()> {
    save(path.as_ref(), specs.into_iter().enumerate().collect(), make, &[])
}

pub fn save_with_metadata(
    path: &Path,
    tensors: Vec<(String, Tensor)>,
    metadata: &[(&str, &str)],
) -> Result<()> {
    let specs = tensors.iter().map(|(name, tensor)| (name.clone(), tensor.into())).enumerate();
    save(path, specs.collect(), |at| Ok(tensors[at].1.clone()), metadata)
}

/// A tensor's place in the caller's list, its name and its form.
type Listed = (usize, (String, TensorSpec));

fn save(
    path: &Path,
    mut tensors: Vec<Listed>,
    mut make: impl FnMut(usize) -> Result<Tensor>,
    metadata: &[(&str, &str)],
) -> Result<()> {
    // With the widest elements first, every tensor is aligned.
    tensors.sort_by_key(|(_, (name, spec))| (Reverse(spec.dtype().size()), name.clone()));
    let header = header(&tensors, metadata).map_err(|e| e.context(path.display()))?;

    let failed = |cause: std::io::Error| file_error(path, cause);
    let folder =
        path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let prefix = format!(".{}.draft", path.file_name().unwrap_or_default().display());
    // A save that was killed has left its draft, which is as large as the file.
    let earlier = folder.read_dir().into_iter().flatten().flatten();
    earlier
        .filter(|it| it.file_name().to_string_lossy().starts_with(&prefix))
        .for_each(|it| drop(std::fs::remove_file(it.path())));
    let mut draft = tempfile::Builder::new()
        .prefix(&prefix)
        .make_in(folder, |draft| std::fs::File::create_new(draft))
        .map_err(failed)?;
    let mut out = BufWriter::new(draft.as_file_mut());
    out.write_all(&(header.len() as u64).to_le_bytes())
        .and_then(|()| out.write_all(&header))
        .map_err(failed)?;
    for (at, (name, spec)) in &tensors {
        let write = |tensor: Tensor| match TensorSpec::from(&tensor) == *spec {
            true => tensor.to_writer(&mut out),
            false => Err(Error::invalid(format!("it is {tensor:?}, and not {spec}"))),
        };
        make(*at)
            .and_then(write)
            .map_err(|e| e.context(format_args!("saving {name} to {}", path.display())))?;
    }
    out.into_inner()
        .map_err(|e| e.into_error())
        .and_then(|file| file.sync_all())
        .map_err(failed)?;
    // Unlike `persist`, this replaces on Windows too a file that is open, as one just loaded is.
    std::fs::rename(draft.into_temp_path(), path).map_err(failed)
}

fn header(tensors: &[Listed], metadata: &[(&str, &str)]) -> Result<Vec<u8>> {
    let mut names = HashSet::from(["__metadata__"]);
    let mut infos = Vec::new();
    let mut offset = 0;
    for (_, (name, tensor)) in tensors {
        if !names.insert(name) {
            return Err(Error::invalid(format!("the name {name:?} is taken")));
        }
        let stored = DTYPES.iter().find(|(dtype, _)| *dtype == tensor.dtype());
        let (_, dtype) = stored
            .ok_or_else(|| Error::invalid(format!("the format has no {}", tensor.dtype())))?;
        let end = tensor
            .shape()
            .iter()
            .fold(tensor.dtype().size(), |bytes, size| bytes.saturating_mul(*size))
            .saturating_add(offset);
        infos.push((
            name.clone(),
            TensorInfo { dtype: *dtype, shape: tensor.shape().into(), data_offsets: (offset, end) },
        ));
        offset = end;
    }
    // Python's transformers reads this to know how matrices are laid out.
    let metadata = [("format", "pt")]
        .iter()
        .chain(metadata)
        .map(|(key, value)| (key.to_string(), value.to_string()));
    let metadata = Metadata::new(Some(metadata.collect()), infos).map_err(Error::invalid)?;
    let mut header = serde_json::to_vec(&metadata).map_err(Error::invalid)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    Ok(header)
}
