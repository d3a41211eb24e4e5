//! One model's folder in the Hugging Face cache, laid out as the hub's own clients do.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::remote::RemoteFile;
use super::{is_plain, variable};

/// `HF_HOME`, or its default.
pub fn home() -> Option<PathBuf> {
    let cache = variable("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".cache")));
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(cache?.join("huggingface")))
}

pub struct Cache {
    folder: PathBuf,
    /// All files come from the commit of the first one.
    commit: Option<String>,
}

impl Cache {
    pub fn open(model: &str) -> Result<Self> {
        let root =
            variable("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub")));
        let folder = root.context("there is no home folder for the model cache; set HF_HOME")?;
        let folder = folder.join(format!("models--{}", model.replace('/', "--")));
        let commit =
            fs::read_to_string(folder.join("refs/main")).ok().map(|text| text.trim().to_owned());
        Ok(Self { folder, commit: commit.filter(|commit| is_plain(commit)) })
    }

    pub fn commit(&self) -> Option<&str> {
        self.commit.as_deref()
    }

    fn path(&self, kind: &str, name: &str) -> Option<PathBuf> {
        Some(self.folder.join(kind).join(self.commit()?).join(name))
    }

    /// What the cache knows: the file's path, or that the model has no such file.
    pub fn lookup(&self, name: &str) -> Option<Option<PathBuf>> {
        let existing = |kind| self.path(kind, name).filter(|path| path.exists());
        existing("snapshots").map(Some).or_else(|| existing(".no_exist").map(|_| None))
    }

    pub fn note_missing(&self, name: &str) -> Result<()> {
        self.path(".no_exist", name).map_or(Ok(()), |marker| open(&marker).map(drop))
    }

    /// Adds a file. `download` completes a draft, which holds what an earlier run got.
    pub fn store(
        &mut self,
        name: &str,
        file: &RemoteFile,
        download: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<PathBuf> {
        // Another process may be after the same file.
        let locks =
            self.folder.with_file_name(".locks").join(self.folder.file_name().unwrap_or_default());
        let lock = open(&locks.join(format!("{}.lock", file.etag)))?;
        lock.lock().context("cannot lock the model cache")?;

        let (blob, path) = (
            self.folder.join("blobs").join(&file.etag),
            self.folder.join("snapshots").join(&file.commit).join(name),
        );
        if !path.exists() {
            if !blob.exists() {
                let draft = blob.with_file_name(format!("{}.incomplete", file.etag));
                download(&mut open(&draft)?)?;
                fs::rename(&draft, &blob).with_context(|| cannot_write(&blob))?;
            }
            link(&file.etag, &blob, &path).with_context(|| cannot_write(&path))?;
        }
        if self.commit.replace(file.commit.clone()).as_ref() != Some(&file.commit) {
            let reference = self.folder.join("refs/main");
            open(&reference)?;
            fs::write(&reference, &file.commit).with_context(|| cannot_write(&reference))?;
        }
        Ok(path)
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// Opens a file to write, making it and its folders if need be.
fn open(path: &Path) -> Result<File> {
    fs::create_dir_all(path.with_file_name(""))
        .and_then(|()| File::options().create(true).write(true).truncate(false).open(path))
        .with_context(|| cannot_write(path))
}

/// Makes `path` lead to the blob. Where links cannot be made, the blob moves there.
fn link(etag: &str, blob: &Path, path: &Path) -> std::io::Result<()> {
    fs::create_dir_all(path.with_file_name(""))?;
    let _ = fs::remove_file(path); // A link whose blob was deleted.
    #[cfg(unix)]
    if std::os::unix::fs::symlink(Path::new("../../blobs").join(etag), path).is_ok() {
        return Ok(());
    }
    let _ = etag;
    fs::rename(blob, path)
}
