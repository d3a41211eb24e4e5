//! A server's entry in a folder of workers.

use std::path::{Path, PathBuf};

use tensor_platform::Process;
use tensor_platform::files::file_error;
use toml::Value;

use super::list::check_name;
use crate::Result;

/// A server's entry in a folder of workers, which `file://FOLDER` reads. Dropping it removes the
/// entry. It holds no token.
#[derive(Debug)]
#[must_use = "dropping it withdraws the announcement"]
pub struct Announcement {
    path: PathBuf,
    text: String,
    process: Process,
}

impl Announcement {
    /// Writes `NAME.toml` into `folder`, in place of any earlier one of that name.
    pub fn new(folder: impl AsRef<Path>, name: &str, device_strings: &[String]) -> Result<Self> {
        check_name(name).map_err(|e| e.context(format_args!("the name {name:?}")))?;
        let (folder, specs) = (folder.as_ref(), Value::from(device_strings.to_vec()));
        let text = format!("version = 1\n\n[workers]\n\"{name}\" = {specs}\n");
        // A reader sees the whole file or none.
        let (path, draft) =
            (folder.join(format!("{name}.toml")), folder.join(format!("{name}.draft")));
        let written = std::fs::create_dir_all(folder)
            .and_then(|()| std::fs::write(&draft, &text))
            .and_then(|()| std::fs::rename(draft, &path));
        written.map_err(|e| file_error(&path, e)).map(|()| Self {
            path,
            text,
            process: Process::current(),
        })
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        // A server that has taken over the name keeps it, and so does the parent of a forked child.
        if self.process.is_current()
            && std::fs::read_to_string(&self.path).is_ok_and(|text| text == self.text)
        {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}
