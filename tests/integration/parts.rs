//! Files and data, in and out.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::support::*;

const IMAGES: [(&str, &[u8]); 4] = [
    ("image/png", include_bytes!("../fixtures/images/dot.png")),
    ("image/jpeg", include_bytes!("../fixtures/images/dot.jpg")),
    ("image/webp", include_bytes!("../fixtures/images/dot.webp")),
    ("image/gif", include_bytes!("../fixtures/images/dot.gif")),
];

/// Serves `/moved` as a redirect to `/my%20notes.csv`, that as eight bytes, and nothing else.
fn file_server() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut socket in listener.incoming().map_while(Result::ok) {
            let mut request = [0; 2048];
            let _ = socket.read(&mut request);
            let (head, body) = match &request {
                request if request.starts_with(b"GET /moved") => {
                    ("302 Found\r\nLocation: /my%20notes.csv", "")
                }
                request if request.starts_with(b"GET /my%20notes.csv") => ("200 OK", "a,b\n1,2\n"),
                _ => ("404 Not Found", ""),
            };
            let _ = write!(socket, "HTTP/1.1 {head}\r\nConnection: close\r\n\r\n{body}");
        }
    });
    url
}

async fn delivered(task: &Value) -> Vec<Value> {
    let splices = Dsh::shared().events(text(&task["contextId"]), "agent/inbox/spliced").await;
    items(&splices[0]["inserted"][0]["content"]).to_vec()
}

#[tokio::test]
async fn images_files_and_data_reach_dsh() {
    let relay = Setup::attached().start();
    let mut parts: Vec<_> = IMAGES
        .iter()
        .map(|(kind, bytes)| json!({"raw": STANDARD.encode(bytes), "mediaType": kind}))
        .collect();
    parts.push(json!({"raw": STANDARD.encode("a,b\n"), "filename": "../notes & more.csv"}));
    parts.push(json!({"data": {"exit": 0}}));
    let task = relay.send(with_parts(parts.into())).await;
    assert_eq!(state(&task), "COMPLETED", "{task}");
    let content = delivered(&task).await;
    let kinds: Vec<_> = content.iter().map(|block| text(&block["type"])).collect();
    assert_eq!(kinds, ["image", "image", "image", "image", "file", "text"]);
    assert_eq!(
        (&content[4]["attachment"]["name"], &content[4]["attachment"]["bytes"]),
        (&json!("notes & more.csv"), &json!(4))
    );
    assert_eq!(content[5]["text"], "<data>\n{\n  \"exit\": 0\n}\n</data>");

    let mut old = v03_message("@images");
    let image = json!({"kind": "file", "file": {"bytes": STANDARD.encode(IMAGES[0].1), "mimeType": "image/png"}});
    old["parts"].as_array_mut().unwrap().insert(0, image);
    assert_eq!(
        answer(&relay.version(None).result("message/send", json!({"message": old})).await),
        "images: 1"
    );
}

#[tokio::test]
async fn a_file_url_is_fetched_within_the_rules() {
    let server = file_server();
    let linked =
        |path: &str| with_parts(json!([{"text": "read"}, {"url": format!("{server}{path}")}]));
    let strict = Setup::attached().start();
    assert_contains(
        strict.refused(linked("/moved")).await,
        "message.parts[1]: cannot be fetched: the address is private",
    );
    assert_contains(
        strict.refused(with_parts(json!([{"url": "file:///etc/hostname"}]))).await,
        "only http and https",
    );
    assert_eq!(strict.result("ListTasks", json!({})).await["totalSize"], 0);

    let relay = Setup::attached()
        .set("server.allow_private_urls", "true")
        .set("limits.download_bytes", "12")
        .start();
    let task = relay.send(linked("/my%20notes.csv")).await;
    assert_eq!(delivered(&task).await[1]["attachment"]["name"], "my notes.csv");
    assert_eq!(delivered(&relay.send(linked("/moved")).await).await[1]["attachment"]["bytes"], 8);
    assert_contains(relay.refused(linked("/absent")).await, "404");
    let twice = json!([{"url": format!("{server}/moved")}, {"url": format!("{server}/moved")}]);
    assert_contains(relay.refused(with_parts(twice)).await, "limits.download_bytes");
}

#[tokio::test]
async fn a_part_that_cannot_be_delivered_is_named() {
    let relay = Setup::attached().start();
    let image = |bytes: &[u8]| {
        with_parts(
            json!([{"raw": STANDARD.encode(bytes), "mediaType": "image/png", "filename": "a.png"}]),
        )
    };
    assert_contains(relay.refused(image(b"not an image at all")).await, "message.parts[0] (a.png)");
    // Only dsh finds out that this one is cut short.
    let broken = image(&IMAGES[0].1[..40]);
    let task = relay.send(broken.clone()).await;
    assert_eq!(state(&task), "FAILED");
    assert_contains(status_text(&task), "message.parts[0] (a.png)");

    let running = relay.stream(after(&task, "@stream 40 50")).await.answering().await;
    let mut steering = to(&running, "");
    steering["parts"] = broken["parts"].clone();
    assert_contains(
        &relay.send(steering).await["metadata"]["notDelivered"],
        "message.parts[0] (a.png)",
    );
}

#[tokio::test]
async fn presented_files_become_artifacts_for_their_owner_alone() {
    let relay = Setup::attached().with_tokens().start();
    let ann = relay.caller("ann");
    let first = ann.send(message("hello")).await;
    let workspace = relay.workspace(&first);
    let large: Vec<u8> = (0..300_000u32).map(|n| (n % 251) as u8).collect();
    fs::write(workspace.join("small.txt"), "alpha").unwrap();
    fs::write(workspace.join("large #1.bin"), &large).unwrap();
    let secret = relay.outside("secret");
    fs::write(&secret, "secret").unwrap();
    std::os::unix::fs::symlink(secret.parent().unwrap(), workspace.join("link")).unwrap();
    let files = json!([{"path": "small.txt", "description": "the result"}, {"path": "large #1.bin"}, {"path": "link/secret"}]);
    let mut events =
        ann.stream(after(&first, &tool("present", json!({"files": files})))).await.end().await;

    let task = ann.get(&events.task().await).await;
    let named = |name: &str| {
        items(&task["artifacts"]).iter().find(|artifact| artifact["name"] == name).unwrap()
    };
    assert_eq!(items(&task["artifacts"]).len(), 3, "{}", answer(&task));
    assert_eq!(named("small.txt")["description"], "the result");
    assert_eq!(
        named("small.txt")["parts"],
        json!([{"raw": "YWxwaGE=", "filename": "small.txt", "mediaType": "text/plain"}])
    );
    assert!(
        events.seen.iter().any(|event| event["artifactUpdate"]["artifact"] == *named("small.txt"))
    );
    assert_contains(&task["metadata"]["notDelivered"], "outside the workspace");

    fs::remove_dir_all(workspace).unwrap();
    let path = text(&named("large #1.bin")["parts"][0]["url"]).strip_prefix(&relay.url).unwrap();
    assert!(ann.fetch(path).await.bytes().await.unwrap() == large);
    assert_eq!(relay.caller("bob").fetch(path).await.status(), 404);
    assert_eq!(relay.fetch(path).await.status(), 401);
    let escape = format!("/a2a/files/{}/..%2F..%2Frelay.db/x", text(&task["id"]));
    assert_eq!(ann.fetch(&escape).await.status(), 404);
}
