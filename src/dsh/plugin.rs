//! The relay's plugins for dsh, and the patch file that makes dsh load the one that sends webhooks.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::json;
use sha2::{Digest, Sha256};
use url::Url;

/// A file of `plugin/`, whose name ends in `.mjs`.
pub(super) struct Module {
    pub name: &'static str,
    pub source: &'static str,
}

macro_rules! module {
    ($name:literal) => {
        Module { name: $name, source: include_str!(concat!("../../plugin/", $name, ".mjs")) }
    };
}

pub(super) const MODULES: [Module; 5] = [
    module!("webhook"),
    module!("agent"),
    module!("modules"),
    module!("worker"),
    module!("history"),
];

/// The usual mode of a new file. A hooked dsh may run as another user.
const READABLE: u32 = 0o666;

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings<'a> {
    pub url: String,
    /// The variable that holds the token, which so stays out of the file.
    pub token_env: &'a str,
    /// False where the relay follows the events itself, and only the model requests are needed.
    pub events: bool,
}

/// Writes both files into `folder`, and returns the path of the patch.
pub fn write(folder: &Path, settings: &Settings) -> io::Result<PathBuf> {
    let [webhook, ..] = &MODULES;
    let name = write_module(folder, webhook)?;
    // JSON is YAML, and needs no thought about quoting.
    let patch =
        json!([{ "insert": [{ "id": "dsh-relay-webhook", "name": name, "config": settings }] }]);
    let patch = format!("{patch:#}\n");
    // Each relay that is hooked gets a file of its own.
    let tag = if settings.events {
        hex::encode(&Sha256::digest(&patch)[..4])
    } else {
        "launched".to_owned()
    };
    let path = std::path::absolute(folder.join(format!("patch-{tag}.yml")))?;
    replace(&path, &patch, READABLE)?;
    Ok(path)
}

/// Returns the name by which a patch loads it.
pub(super) fn write_module(folder: &Path, Module { name, source }: &Module) -> io::Result<Url> {
    std::fs::create_dir_all(folder)?;
    let module = std::path::absolute(folder.join(format!("{name}.mjs")))?;
    replace(&module, source, READABLE)?;
    Url::from_file_path(&module).map_err(|()| io::ErrorKind::InvalidFilename.into())
}

/// Another dsh may be loading the file at this moment.
pub(super) fn replace(path: &Path, content: &str, mode: u32) -> io::Result<()> {
    let draft = path.with_extension(format!("{}.tmp", std::process::id()));
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(mode).open(&draft)?;
    file.write_all(content.as_bytes())?;
    std::fs::rename(draft, path)
}
