//! Reading files as people save them, and writing files that hold secrets.

use std::{
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;

use crate::Error;

const MAX_TEXT_BYTES: u64 = 1 << 20;

pub(crate) fn failed<'a>(action: &'static str, path: &'a Path) -> impl FnOnce(io::Error) -> Error + 'a {
    move |cause| Error::File { action, path: path.to_owned(), cause }
}

/// The file that people mean by `typed` where no shell has read it: `~` is their home, and any other
/// relative path starts in `folder`. It refuses what only a shell could expand.
pub fn typed_path(typed: &Path, folder: &Path) -> Result<PathBuf, Error> {
    let (literal, mut parts) = (folder.join(typed), typed.components());
    let first = parts.next().map(|first| first.as_os_str().to_string_lossy()).unwrap_or_default();
    let invalid = |cause: String| Error::invalid(format!("the path {}", typed.display()), cause);
    if first == "~" {
        let meant = dirs::home_dir()
            .ok_or_else(|| invalid("this user has no home folder".into()))?
            .join(parts.as_path());
        // Or a broker whose data is there would start empty somewhere else.
        if literal.exists() {
            let [meant, literal] =
                [meant, folder.join(".").join(typed)].map(|path| path.display().to_string());
            return Err(invalid(format!(
                "it means {meant}, but {literal} exists, under a folder named ~; move that, or name the one you mean in full"
            )));
        }
        return Ok(meant);
    }
    let is_for_a_shell = first.starts_with('$') || (first.starts_with('~') && parts.next().is_some());
    if is_for_a_shell && !folder.join(&*first).exists() {
        return Err(invalid(format!(
            "only a shell expands {first}; write the path in full, or start it with ~/"
        )));
    }
    Ok(literal)
}

/// Reads a small text file: UTF-8, or what its byte-order mark says.
pub fn read_text(path: &Path) -> Result<String, Error> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes))
        .map_err(failed("read", path))?;
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        return Err(Error::invalid(path.display(), "it is larger than 1 MiB"));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        (_, encoding, true) => {
            Err(Error::invalid(path.display(), format!("it is not {} text", encoding.name())))
        }
    }
}

/// Reads a TOML file. An error names the line, but does not show it: it may hold a token.
pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let text = read_text(path)?;
    toml::from_str(&text).map_err(|error| {
        let before = error.span().filter(|span| span.end > 0).and_then(|span| text.get(..span.start));
        let line = before.map(|before| format!("line {}: ", before.matches('\n').count() + 1));
        Error::invalid(path.display(), format!("{}{}", line.unwrap_or_default(), error.message().trim_end()))
    })
}

/// Makes a folder, with any parents, that only its owner can enter.
pub fn create_private_dir(path: &Path) -> Result<(), Error> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path).map_err(failed("make the folder", path))?;
    sync_parent(path).map_err(failed("sync the folder above", path))
}

/// Replaces a file in one durable step. Only its owner can read it.
pub fn write_private(path: &Path, contents: &[u8]) -> Result<(), Error> {
    let draft = path.with_added_extension("new");
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    // A draft that is already there may have another mode, or be a link.
    let _ = fs::remove_file(&draft);
    let written = options.write(true).create_new(true).open(&draft).and_then(|mut file| {
        file.write_all(contents)?;
        file.sync_all()
    });
    written.map_err(failed("write", path))?;
    rename(&draft, path)
}

/// Renames a file or folder durably.
pub fn rename(from: &Path, to: &Path) -> Result<(), Error> {
    fs::rename(from, to).and_then(|()| sync_parent(to)).map_err(failed("write", to))
}

fn sync_parent(path: &Path) -> io::Result<()> {
    match std::path::absolute(path)?.parent() {
        Some(parent) if cfg!(unix) => File::open(parent)?.sync_all(),
        _ => Ok(()),
    }
}
