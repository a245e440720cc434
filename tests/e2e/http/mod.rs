//! The HTTP API through curl, and the console in Chromium.

mod access;
mod browser;
mod contents;
mod logins;
mod serving;
mod work;

use std::process::Command;

use saltern_tests::{Daemon, Site, run, wait_until};
use serde_json::Value as Json;

const PORT: u16 = 24590;

/// `own` is more of what is under `saltern`.
fn settings(own: &str) -> String {
    format!("saltern: {{http: {{listen: '$HOST:{PORT}'}}, {own}}}\n")
}

#[derive(Clone)]
struct Client {
    url: String,
    /// These are given to curl with every request.
    flags: Vec<String>,
}

#[derive(Debug)]
struct Response {
    /// This is 0 if there was no answer.
    status: u16,
    head: String,
    body: String,
}

fn new_token(site: &Site, name: &str, role: &str) -> String {
    site.json(&["token", "create", name, "--role", role])["token"].as_str().unwrap().into()
}

impl Client {
    fn stranger(site: &Site) -> Self {
        Self { url: format!("http://{}:{PORT}", site.host), flags: Vec::new() }
    }

    /// Makes a token that is named as its role.
    fn of_role(site: &Site, role: &str) -> Self {
        Self::stranger(site).bearing(&new_token(site, role, role))
    }

    fn bearing(&self, token: &str) -> Self {
        self.with(&["-H", &format!("Authorization: Bearer {token}")])
    }

    fn with(&self, flags: &[&str]) -> Self {
        let mut client = self.clone();
        client.flags.extend(flags.iter().map(ToString::to_string));
        client
    }

    fn curl(&self, path: &str) -> Command {
        let mut curl = Command::new("curl");
        curl.args(["--noproxy", "*", "--silent", "--globoff", "--no-buffer", "--include"]);
        curl.args(&self.flags).arg(format!("{}{path}", self.url));
        curl
    }

    fn get(&self, path: &str) -> Response {
        let text = run(&mut self.curl(path)).out;
        let (head, body) = text.split_once("\r\n\r\n").unwrap_or_default();
        let status = head.split(' ').nth(1).map_or(0, |status| status.parse().unwrap());
        Response { status, head: head.to_lowercase(), body: body.into() }
    }

    fn post(&self, path: &str, body: impl std::borrow::Borrow<Json>) -> Response {
        self.with(&["--json", &body.borrow().to_string()]).get(path)
    }

    /// Returns once the stream is open.
    fn follow(&self, site: &Site, query: &str) -> Daemon {
        let output = site.path(&saltern_common::crypto::nonce().unwrap());
        let stream = Daemon::start(&mut self.curl(&format!("/v1/events{query}")), &output);
        wait_until("the stream", || stream.output().contains(": open"));
        stream
    }
}

impl Response {
    /// Asserts the status, and returns the body.
    #[track_caller]
    fn is(self, status: u16) -> Json {
        assert_eq!(self.status, status, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    fn ok(self) -> Json {
        self.is(200)
    }
}
