//! Copies a release's data folder as if the release had just stopped there.
//!
//! Only what ties it to a place or a day is changed: the paths of workspaces, the push receiver's
//! address, and when push configs expire. The SQL is for the release's schema, not for today's.

use std::fs;
use std::path::Path;

use super::fixture::Release;
use crate::support::*;

const SESSIONS: &str = "dsh-home/sessions";

pub async fn copy(release: &Release, data: &Path, receiver_url: &str) {
    let source = release.folder.join("data");
    let old = format!("{}/data/workspaces", text(&release.expected["root"]));
    let new = data.join("workspaces").to_str().unwrap().to_owned();
    for entry in walkdir::WalkDir::new(&source).into_iter().map(Result::unwrap) {
        let name = entry.path().strip_prefix(&source).unwrap();
        if entry.file_type().is_dir() {
            continue;
        }
        let content = fs::read(entry.path()).unwrap();
        match name.strip_prefix(SESSIONS) {
            Ok(log) => place_log(&data.join(SESSIONS), log, &content, (&old, &new)),
            Err(_) => write(&data.join(name), &content),
        }
    }

    let [old, new, old_url, new_url] =
        [&old, &new, text(&release.expected["receiverUrl"]), receiver_url]
            .map(|text| format!("'{}'", text.replace('\'', "''")));
    let moved = |column, key| {
        format!("json_set({column}, '{key}', replace({column} ->> '{key}', {old}, {new}))")
    };
    let (record, header) = (moved("record", "$.context.workspace"), moved("header", "$.cwd"));
    let mut db = Database::connect(&format!("sqlite:{}", data.join("relay.db").display())).await;
    db.run(&format!(
        "UPDATE contexts SET workspace = replace(workspace, {old}, {new});
         UPDATE tasks SET record = {record};
         UPDATE logs SET header = {header};
         UPDATE push_configs SET config = replace(config, {old_url}, {new_url});
         UPDATE push_configs SET ended_at = unixepoch() * 1000 WHERE ended_at IS NOT NULL"
    ))
    .await;
}

/// dsh keeps a log under the name of its workspace, with the header in a zstd frame of its own.
fn place_log(sessions: &Path, name: &Path, log: &[u8], (old, new): (&str, &str)) {
    let (header, events) = str::from_utf8(log).unwrap().split_once('\n').unwrap();
    let mut header: Value = serde_json::from_str(header).unwrap();
    let workspace = text(&header["cwd"]).replace(old, new);
    // Git keeps no empty folder.
    fs::create_dir_all(&workspace).unwrap();
    let path = sessions.join(project_key(&workspace)).join(name).with_added_extension("zstd");
    header["cwd"] = workspace.into();
    write(&path, &[zstd_frame(&format!("{header}\n")), zstd_frame(events)].concat());
}

/// dsh's name for the folder of a workspace's sessions.
fn project_key(workspace: &str) -> String {
    let escape = |unit: u16| match char::from_u32(unit.into()) {
        Some(plain) if plain.is_ascii_alphanumeric() || "._-".contains(plain) => plain.to_string(),
        _ => format!("~{unit:04X}"),
    };
    let segments = workspace.split(['/', '\\', ':']).filter(|segment| !segment.is_empty());
    let segments: Vec<String> =
        segments.map(|segment| segment.encode_utf16().map(escape).collect()).collect();
    format!("--{:.251}--", segments.join("-").trim_start_matches('-'))
}

/// A frame of raw blocks (RFC 8878), which takes no compressor.
fn zstd_frame(content: &str) -> Vec<u8> {
    const MAGIC_AND_128_KIB_WINDOW: [u8; 6] = [0x28, 0xb5, 0x2f, 0xfd, 0, 7 << 3];
    let mut frame = MAGIC_AND_128_KIB_WINDOW.to_vec();
    let mut blocks = content.as_bytes().chunks(128 << 10).peekable();
    while let Some(block) = blocks.next() {
        let header = block.len() << 3 | usize::from(blocks.peek().is_none());
        frame.extend(header.to_le_bytes()[..3].iter().chain(block));
    }
    frame
}

fn write(path: &Path, content: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}
