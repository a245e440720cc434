//! A line does one thing, and fits the page.

use syn::spanned::Spanned;
use syn::visit::{self, Visit};
use syn::{BinOp, Expr, Pat};

use crate::source_files;

const MAX_COLUMNS: usize = 100;
const LONG_LINE: &str = "the line is too long, and rustfmt gives up on the code around it";
const TUPLE_ASSIGNMENT: &str = "write one binding or assignment to a line";
const CONDITION_IN_SUM: &str = "a condition is used as a number; write an `if`";

/// The line and the remedy of each fault.
#[derive(Default)]
struct Faults(Vec<(usize, &'static str)>);

impl Faults {
    fn of(text: &str, syntax: &syn::File) -> Vec<(usize, &'static str)> {
        let mut faults = Self::default();
        for (index, line) in text.lines().enumerate() {
            if line.chars().count() > MAX_COLUMNS {
                faults.0.push((index + 1, LONG_LINE));
            }
        }
        faults.visit_file(syntax);
        faults.0.sort_unstable();
        faults.0
    }

    fn add(&mut self, place: &impl Spanned, remedy: &'static str) {
        self.0.push((place.span().start().line, remedy));
    }
}

impl Visit<'_> for Faults {
    fn visit_local(&mut self, local: &syn::Local) {
        let pattern = match &local.pat {
            Pat::Type(typed) => &*typed.pat,
            pattern => pattern,
        };
        // A `let ... else` on a tuple is one test of several values, and is fine.
        if let (Pat::Tuple(_), Some(init)) = (pattern, &local.init)
            && matches!(*init.expr, Expr::Tuple(_))
            && init.diverge.is_none()
        {
            self.add(local, TUPLE_ASSIGNMENT);
        }
        visit::visit_local(self, local);
    }

    fn visit_expr_assign(&mut self, assignment: &syn::ExprAssign) {
        if let (Expr::Tuple(_), Expr::Tuple(_)) = (&*assignment.left, &*assignment.right) {
            self.add(assignment, TUPLE_ASSIGNMENT);
        }
        visit::visit_expr_assign(self, assignment);
    }

    fn visit_expr_binary(&mut self, binary: &syn::ExprBinary) {
        let is_arithmetic = matches!(
            binary.op,
            BinOp::Add(_)
                | BinOp::Sub(_)
                | BinOp::Mul(_)
                | BinOp::AddAssign(_)
                | BinOp::SubAssign(_)
        );
        if is_arithmetic && (converts_condition(&binary.left) || converts_condition(&binary.right))
        {
            self.add(binary, CONDITION_IN_SUM);
        }
        visit::visit_expr_binary(self, binary);
    }
}

/// Whether this is `usize::from(a > b)`, or the like.
fn converts_condition(expression: &Expr) -> bool {
    let Expr::Call(call) = expression else { return false };
    let Expr::Path(function) = &*call.func else { return false };
    let is_conversion = function.path.segments.last().is_some_and(|name| name.ident == "from");
    is_conversion && call.args.iter().any(is_condition)
}

/// Syntax has no types, so a name that reads as a question counts as a condition.
fn is_condition(expression: &Expr) -> bool {
    let is_question = |name: &syn::Ident| {
        let name = name.to_string();
        ["is_", "has_", "contains", "starts_with", "ends_with"]
            .iter()
            .any(|start| name.starts_with(start))
    };
    match expression {
        Expr::Binary(binary) => matches!(
            binary.op,
            BinOp::Eq(_)
                | BinOp::Ne(_)
                | BinOp::Lt(_)
                | BinOp::Le(_)
                | BinOp::Gt(_)
                | BinOp::Ge(_)
                | BinOp::And(_)
                | BinOp::Or(_)
        ),
        Expr::Unary(unary) => matches!(unary.op, syn::UnOp::Not(_)),
        Expr::MethodCall(call) => is_question(&call.method),
        Expr::Path(path) => path.path.get_ident().is_some_and(is_question),
        Expr::Field(field) => {
            matches!(&field.member, syn::Member::Named(name) if is_question(name))
        }
        _ => false,
    }
}

#[test]
fn the_source_is_in_plain_style() {
    let mut report = String::new();
    for file in source_files("") {
        for (line, remedy) in Faults::of(&file.text, &file.syntax) {
            report += &format!("{}:{line}: {remedy}\n", file.path.display());
        }
    }
    assert!(report.is_empty(), "\n{report}");
}

#[test]
fn each_kind_of_compressed_line_is_found() {
    let long_comment = format!("// {}", "x".repeat(MAX_COLUMNS));
    let lines = [
        "fn sample() {",
        "let (a, b) = (1, 2);",
        "(a, b) = (3, 4);",
        "total += usize::from(a > b);",
        &long_comment,
        "let (c, d) = pair();",
        "let (Some(e), Some(f)) = (c, d) else { return };",
        "total += usize::from(byte);",
        "}",
    ];
    let text = lines.join("\n");
    assert_eq!(
        Faults::of(&text, &syn::parse_file(&text).unwrap()),
        [(2, TUPLE_ASSIGNMENT), (3, TUPLE_ASSIGNMENT), (4, CONDITION_IN_SUM), (5, LONG_LINE)]
    );
}
