//! One model's folder in the Hugging Face cache, laid out as the hub's own clients do.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::client::{Hub, RemoteFile};
use super::download::{download, is_whole};
use super::hash::Hash;
use super::name::{ModelName, is_plain};
use super::{progress, settings};

pub struct Cache<'a> {
    pub model: ModelName<'a>,
    folder: PathBuf,
    locks: PathBuf,
}

impl<'a> Cache<'a> {
    pub fn open(model: ModelName<'a>) -> Result<Self> {
        let root = settings::cache()?;
        let name = format!("models--{}", model.id.replace('/', "--"));
        Ok(Self { model, folder: root.join(&name), locks: root.join(".locks").join(name) })
    }

    /// Each quantization has its own, so that it stays cached when another comes from a later commit.
    fn reference(&self, quantization: Option<&str>) -> PathBuf {
        let refs = self.folder.join("refs");
        match quantization {
            Some(name) => refs.join("gguf").join(name.to_uppercase()).join(self.model.revision),
            None => refs.join(self.model.revision),
        }
    }

    /// The commit that the revision had when it was last downloaded.
    pub fn commit(&self) -> Option<String> {
        if let Some(commit) = self.model.commit() {
            return Some(commit.into());
        }
        let read = |quantization| tensor_core::text::read(&self.reference(quantization), 1).ok();
        let commit = read(self.model.quantization).or_else(|| read(None))?;
        Some(commit.trim().to_owned()).filter(|commit| is_plain(commit))
    }

    /// Points the revision at `commit`. A cache that is read-only stays as it is.
    pub fn set_commit(&self, commit: &str) {
        if self.commit().as_deref() != Some(commit) {
            let reference = self.reference(self.model.quantization);
            let _ = open(&reference).map(|_| fs::write(&reference, commit));
        }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// Adds a file to its commit's snapshot.
    pub fn store(&self, hub: &Hub, file: &RemoteFile) -> Result<()> {
        // An ETag that is no hash may be another file's too.
        let unique = Hash::of(&format!("{}/{}", file.commit, file.name));
        let key = file.hash.as_ref().unwrap_or(&unique).hex();

        // Where the file system has no locks, the hash guards against another process.
        let lock = open(&self.locks.join(format!("{key}.lock")))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            progress::note(format_args!("waiting for another download of {}", file.name));
            lock.lock().context("cannot lock the model cache")?;
        }
        let path = self.snapshot(&file.commit).join(&file.name);
        if path.exists() {
            return Ok(());
        }
        let blob = self.folder.join("blobs").join(key);
        if !File::open(&blob).map_or(Ok(false), |mut blob| is_whole(file, &mut blob))? {
            let draft = blob.with_extension("incomplete");
            download(hub, file, &mut open(&draft)?)?;
            fs::rename(&draft, &blob).with_context(|| cannot_write(&blob))?;
        }
        // Python trusts this mark of a missing file, even beside the file.
        let _ = fs::remove_file(self.folder.join(".no_exist").join(&file.commit).join(&file.name));
        let to_blobs = "../".repeat(file.name.split('/').count() + 1) + "blobs";
        link(&Path::new(&to_blobs).join(key), &blob, &path).with_context(|| cannot_write(&path))
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// Opens a file to read and write, making it and its folders if need be.
fn open(path: &Path) -> Result<File> {
    let mut options = File::options();
    options.create(true).read(true).write(true).truncate(false);
    fs::create_dir_all(path.with_file_name(""))
        .and_then(|()| options.open(path))
        .with_context(|| cannot_write(path))
}

/// Makes `path` lead to the blob, which lies at `relative` from it. Where links cannot be made, the blob moves there.
fn link(relative: &Path, blob: &Path, path: &Path) -> std::io::Result<()> {
    fs::create_dir_all(path.with_file_name(""))?;
    let _ = fs::remove_file(path); // A link whose blob was deleted.
    #[cfg(unix)]
    if std::os::unix::fs::symlink(relative, path).is_ok() {
        return Ok(());
    }
    let _ = relative;
    fs::rename(blob, path)
}
