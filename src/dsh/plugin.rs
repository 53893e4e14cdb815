//! The webhook plugin, and the patch file that makes dsh load it.

use std::io;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::json;
use sha2::{Digest, Sha256};
use url::Url;

const SOURCE: &str = include_str!("../../plugin/webhook.mjs");

#[derive(Serialize)]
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
    std::fs::create_dir_all(folder)?;
    let module = std::path::absolute(folder.join("webhook.mjs"))?;
    let name = Url::from_file_path(&module).map_err(|()| io::ErrorKind::InvalidFilename)?;
    // JSON is YAML, and needs no thought about quoting.
    let patch =
        json!([{ "insert": [{ "id": "dsh-relay-webhook", "name": name, "config": settings }] }]);
    let patch = format!("{patch:#}\n");
    // Each relay that is hooked gets a file of its own. A launched dsh's is new at every start.
    let tag = if settings.events {
        hex::encode(&Sha256::digest(&patch)[..4])
    } else {
        "launched".to_owned()
    };
    let path = module.with_file_name(format!("patch-{tag}.yml"));
    replace(&module, SOURCE)?;
    replace(&path, &patch)?;
    Ok(path)
}

/// Another dsh may be loading the file at this moment.
fn replace(path: &Path, content: &str) -> io::Result<()> {
    let draft = path.with_extension(format!("{}.tmp", std::process::id()));
    std::fs::write(&draft, content)?;
    std::fs::rename(draft, path)
}
