//! The relay's plugins for dsh, and the patch file that makes dsh load the one that sends webhooks.

use std::io;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::json;
use sha2::{Digest, Sha256};
use url::Url;

use crate::atomic::replace;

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

pub(super) const MODULES: [Module; 7] = [
    module!("webhook"),
    module!("agent"),
    module!("changes"),
    module!("modules"),
    module!("worker"),
    module!("history"),
    module!("checks"),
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

/// Where a dsh's files are written, and where that dsh sees them.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub folder: &'a Path,
    pub seen_at: &'a Path,
}

impl<'a> Place<'a> {
    /// Without a sandbox.
    pub fn at(folder: &'a Path) -> Self {
        Self { folder, seen_at: folder }
    }

    /// Returns the path that dsh knows the file by.
    pub(super) fn write(self, name: &str, content: &str, mode: u32) -> io::Result<PathBuf> {
        std::fs::create_dir_all(self.folder)?;
        replace(&self.folder.join(name), content, mode)?;
        std::path::absolute(self.seen_at.join(name))
    }
}

/// Writes both files, and returns the path of the patch.
pub fn write(place: Place, settings: &Settings) -> io::Result<PathBuf> {
    let [webhook, ..] = &MODULES;
    let name = write_module(place, webhook)?;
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
    place.write(&format!("patch-{tag}.yml"), &patch, READABLE)
}

/// Returns the name by which a patch loads it.
pub(super) fn write_module(place: Place, Module { name, source }: &Module) -> io::Result<Url> {
    let module = place.write(&format!("{name}.mjs"), source, READABLE)?;
    Url::from_file_path(&module).map_err(|()| io::ErrorKind::InvalidFilename.into())
}
