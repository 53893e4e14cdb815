//! A real OIDC provider, npm's `oidc-provider`.

use super::*;

pub struct OidcProvider {
    _process: Running,
    pub url: String,
    pub relay_port: String,
}

impl OidcProvider {
    pub fn start() -> Self {
        let (mut node, relay_port) = (tethered("node"), free_port().to_string());
        node.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/oidc/provider.mjs"));
        node.args([free_port().to_string(), format!("http://127.0.0.1:{relay_port}/")]);
        let mut process = Running(node.stderr(std::process::Stdio::null()).spawn().unwrap());
        Self { url: process.line_after("issuer ").unwrap(), _process: process, relay_port }
    }

    pub async fn token(&self, name: &str, audience: &str) -> String {
        let request = http().post(format!("{}/token", self.url)).basic_auth(name, Some("secret"));
        let request = request.header("content-type", "application/x-www-form-urlencoded");
        let answer =
            request.body(format!("grant_type=client_credentials&resource={audience}")).send().await;
        text(&answer.unwrap().json::<Value>().await.unwrap()["access_token"]).to_owned()
    }
}
