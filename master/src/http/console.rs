//! The files of the console, which are part of the binary. They hold no secret.

use axum::Router;
use axum::http::header;
use axum::routing::get;

use super::App;

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        [$(($name, include_str!(concat!("../../../console/", $name)))),*]
    };
}

const FILES: [(&str, &str); 23] = embed![
    "index.html",
    "icon.svg",
    "style.css",
    "app.js",
    "api.js",
    "dom.js",
    "parts.js",
    "actions.js",
    "charts.js",
    "returns.js",
    "views/audit.js",
    "views/config.js",
    "views/events.js",
    "views/job.js",
    "views/jobs.js",
    "views/keys.js",
    "views/member.js",
    "views/members.js",
    "views/overview.js",
    "views/rollout.js",
    "views/rollouts.js",
    "views/run.js",
    "views/sign-in.js",
];

pub(super) fn add_files(mut router: Router<App>) -> Router<App> {
    for (name, text) in FILES {
        let content_type = match name.rsplit('.').next() {
            Some("html") => "text/html; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/javascript; charset=utf-8",
        };
        let path = format!("/{}", name.trim_end_matches("index.html"));
        router =
            router.route(&path, get(async move || ([(header::CONTENT_TYPE, content_type)], text)));
    }
    router
}
