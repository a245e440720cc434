//! Every route of the API, with the right that it needs.

use saltern_protocol::Role;

use super::access::Access;
use super::events::{self, EventFilter, StreamItem};
use super::handlers::session::{self, SignIn, SignedIn};
use super::handlers::{Nothing, cluster, jobs, master, members, rollouts};
use super::table::{Route, Table};

const VIEWER: Access = Access::Role(Role::Viewer);
const OPERATOR: Access = Access::Role(Role::Operator);
const ADMIN: Access = Access::Role(Role::Admin);
const VIEWER_OR_LOGIN: Access = Access::RoleOrSaltRight(Role::Viewer);
const OPERATOR_OR_LOGIN: Access = Access::RoleOrSaltRight(Role::Operator);
const ADMIN_OR_LOGIN: Access = Access::RoleOrSaltRight(Role::Admin);
const JSON: &str = "application/json";

pub(super) fn table() -> Table {
    let mut table = Table::new();
    add_master(&mut table);
    add_members(&mut table);
    add_jobs(&mut table);
    add_rollouts(&mut table);
    add_cluster(&mut table);
    table
}

fn add_master(table: &mut Table) {
    let sign_in = Route::new("POST /v1/login", None, "Begin a session");
    table.add_raw::<SignIn, SignedIn, _>(sign_in, JSON, session::sign_in);
    let sign_out = Route::new("POST /v1/logout", Some(VIEWER_OR_LOGIN), "End this session");
    table.add_raw::<Nothing, SignedIn, _>(sign_out, JSON, |app, request| {
        session::sign_out(app, request, VIEWER_OR_LOGIN)
    });
    let stream = Route::new("GET /v1/events", Some(VIEWER), "Follow the event bus");
    table.add_raw::<EventFilter, StreamItem, _>(stream, "text/event-stream", |app, request| {
        events::stream(app, request, VIEWER)
    });

    table.add("GET /v1/session", VIEWER_OR_LOGIN, "Say who is asking", session::describe);
    table.add("GET /v1/status", VIEWER, "Describe the master", master::status);
    table.add("GET /v1/health", VIEWER, "List the problems", master::health);
    table.add("GET /v1/fleet", VIEWER, "Count members and requests", master::fleet);
    table.add("GET /v1/audit", VIEWER, "Read the audit log", master::audit);
    table.add("GET /v1/generations", VIEWER, "List the generations", master::generations);
    table.add("GET /v1/settings", OPERATOR, "Show the settings", master::settings);
    table.add("POST /v1/reload", ADMIN, "Reload, or preview a reload", master::reload);
    table.add("POST /v1/rollback", ADMIN, "Go back to a generation", master::roll_back);
    table.add("POST /v1/git/update", ADMIN, "Fetch the remotes", master::update_git);
    table.add("POST /v1/workers/restart", ADMIN, "Replace workers", master::restart_workers);
}

fn add_members(table: &mut Table) {
    table.add("GET /v1/members", VIEWER, "List members", members::list);
    table.add("GET /v1/members/{id}", VIEWER, "Describe a minion", members::show);
    table.add("GET /v1/members/{id}/grains", OPERATOR, "Show its grains", members::grains);
    table.add("GET /v1/members/{id}/can-leave", VIEWER, "Ask the budget", members::can_leave);
    table.add("POST /v1/members/{id}/leave", OPERATOR, "Take a leave", members::leave);
    table.add("POST /v1/members/{id}/return", OPERATOR, "End a leave", members::end_leave);
    table.add("POST /v1/members/{id}/tags", OPERATOR, "Set tags", members::tag);
    table.add("GET /v1/keys", VIEWER_OR_LOGIN, "List keys", members::keys);
    table.add("POST /v1/keys/{id}/accept", ADMIN_OR_LOGIN, "Accept a key", members::accept);
    table.add("POST /v1/keys/{id}/reject", ADMIN_OR_LOGIN, "Reject a key", members::reject);
    table.add("POST /v1/keys/{id}/delete", ADMIN_OR_LOGIN, "Delete a key", members::delete);
}

fn add_jobs(table: &mut Table) {
    table.add("GET /v1/jobs", VIEWER_OR_LOGIN, "List past jobs", jobs::list);
    table.add("POST /v1/jobs", ADMIN_OR_LOGIN, "Run a job, or preview it", jobs::run);
    table.add("GET /v1/jobs/{jid}", VIEWER_OR_LOGIN, "Show a job and its returns", jobs::show);
    table.add("GET /v1/jobs/{jid}/folded", OPERATOR_OR_LOGIN, "Fold its returns", jobs::fold);
    table.add("GET /v1/queue", VIEWER, "List queued jobs", jobs::queued);
    table.add("POST /v1/queue/{jid}/cancel", ADMIN, "Cancel a queued job", jobs::cancel);
}

fn add_rollouts(table: &mut Table) {
    table.add("GET /v1/rollouts", VIEWER, "List rollouts", rollouts::list);
    table.add("POST /v1/rollouts", ADMIN, "Roll out a job", rollouts::run);
    table.add("GET /v1/rollouts/{name}", VIEWER, "Show a rollout", rollouts::show);
    table.add("GET /v1/rollouts/{name}/history", VIEWER, "List its past", rollouts::history);
    table.add("POST /v1/rollouts/{name}/start", OPERATOR, "Check now", rollouts::start);
    table.add("POST /v1/rollouts/{name}/pause", OPERATOR, "Pause it", rollouts::pause);
    table.add("POST /v1/rollouts/{name}/resume", OPERATOR, "Resume it", rollouts::resume);
    table.add("POST /v1/rollouts/{name}/promote", OPERATOR, "Promote it", rollouts::promote);
    table.add("POST /v1/rollouts/{name}/abort", OPERATOR, "Abort it", rollouts::abort);
}

fn add_cluster(table: &mut Table) {
    table.add("GET /v1/cluster", VIEWER, "List the masters", cluster::list);
    table.add("POST /v1/cluster/step-down", OPERATOR, "Move the lead", cluster::step_down);
    table.add("POST /v1/cluster/reload", ADMIN, "Reload all masters", cluster::reload);
    table.add("GET /v1/masters/{name}/can-leave", VIEWER, "Ask the budget", cluster::can_leave);
    table.add("POST /v1/masters/{name}/leave", OPERATOR, "Take a leave", cluster::leave);
    table.add("POST /v1/masters/{name}/return", OPERATOR, "End a leave", cluster::end_leave);
    table.add("POST /v1/masters/{name}/tags", OPERATOR, "Set tags", cluster::tag);
}
