//! Salt's module `match`: whether a target selects the minion whose pillar this is.

use std::cell::Cell;

use saltern_common::target::{MinionView, ParseOptions, Target};
use saltern_common::{Series, Value};

use super::Evaluator;
use super::arguments::{Arguments, flag, given, text_or};
use super::merging::Lists;
use super::object::Object;
use crate::error::Result;

pub(super) const NAMES: [&str; 11] = [
    "match.compound",
    "match.filter_by",
    "match.glob",
    "match.grain",
    "match.grain_pcre",
    "match.ipcidr",
    "match.list",
    "match.pcre",
    "match.pillar",
    "match.pillar_pcre",
    "match.search_by",
];

/// The minion, as Salt's matchers see it from a pillar file.
struct Subject<'a> {
    grains: &'a Value,
    /// Unless it is told an id, Salt 3008 matches the master's own, which only Python knows.
    id: Option<&'a str>,
    lacked_id: Cell<bool>,
}

/// One of the matchers, with its options.
struct Matcher<'a> {
    kind: &'a str,
    id: Option<&'a str>,
    delimiter: &'a str,
}

impl MinionView for Subject<'_> {
    fn id(&self) -> &str {
        self.lacked_id.set(self.id.is_none());
        self.id.unwrap_or_default()
    }

    fn grains(&self) -> &Value {
        self.grains
    }

    /// The pillar is still being made.
    fn pillar(&self) -> &Value {
        &Value::Nil
    }
}

impl Evaluator<'_> {
    /// Returns `None`, having changed nothing, if only Python can make this call.
    pub(super) fn call_matcher(
        &mut self,
        grains: &Value,
        arguments: Arguments,
    ) -> Result<Option<Object>> {
        let name = arguments.callee.clone();
        let kind = name.trim_start_matches("match.");
        let option = match kind {
            "filter_by" => return self.match_filter_by(grains, arguments),
            "search_by" => return self.match_search_by(grains, arguments),
            "grain" | "grain_pcre" | "pillar" | "pillar_pcre" => "delimiter",
            _ => "minion_id",
        };
        let ([target], [value]) = arguments.bind(["tgt"], [option])?;
        let value = given(value);
        let value = value.as_ref().map(Object::as_text).transpose()?;
        let matcher = match (option, value) {
            (_, Some(_)) if kind == "ipcidr" => return Ok(None),
            ("delimiter", _) => Matcher { kind, id: None, delimiter: value.unwrap_or(":") },
            _ => Matcher { kind, id: value, delimiter: ":" },
        };
        Ok(self.selects(grains, &matcher, &target.to_value()?).map(Object::from))
    }

    fn match_filter_by(&mut self, grains: &Value, arguments: Arguments) -> Result<Option<Object>> {
        let ([table], [kind, id, merge, joins_lists, default]) = arguments
            .bind(["lookup"], ["tgt_type", "minion_id", "merge", "merge_lists", "default"])?;
        let kind = text_or(kind, "compound")?;
        let id = text_or(given(id), "")?;
        let Some(matcher) = Matcher::named(&kind, &id) else { return Ok(None) };

        let rows = table.as_dict()?.borrow().clone();
        for (target, row) in rows {
            match self.selects(grains, &matcher, &target) {
                None => return Ok(None),
                Some(false) => {}
                Some(true) => return self.merged_row(row, merge, flag(joins_lists)?).map(Some),
            }
        }
        let default = default.map_or(Ok("default".into()), |name| name.as_key())?;
        Ok(Some(table.as_dict()?.get(default).unwrap_or(Object::None)))
    }

    /// As in Salt, `merge` changes the row in its table.
    fn merged_row(&mut self, row: Object, merge: Option<Object>, joins: bool) -> Result<Object> {
        let Some(merge) = merge else { return Ok(row) };
        if !merge.truth()? {
            return Ok(row);
        }
        merge.as_dict()?;
        if matches!(row, Object::None) {
            return Ok(merge);
        }
        let copy = self.deep_copy(&merge)?;
        self.overlay(&row, &copy, if joins { Lists::Join } else { Lists::Replace })?;
        Ok(row)
    }

    fn match_search_by(&self, grains: &Value, arguments: Arguments) -> Result<Option<Object>> {
        let ([table], [kind, id]) = arguments.bind(["lookup"], ["tgt_type", "minion_id"])?;
        let kind = text_or(kind, "compound")?;
        let id = text_or(given(id), "")?;
        let Some(matcher) = Matcher::named(&kind, &id) else { return Ok(None) };

        let mut found = Vec::new();
        for (key, targets) in table.as_dict()?.borrow().iter() {
            for target in targets.items()? {
                match self.selects(grains, &matcher, &target.to_value()?) {
                    None => return Ok(None),
                    Some(false) => {}
                    Some(true) => found.push(key.into()),
                }
            }
        }
        Ok(Some(if found.is_empty() { Object::None } else { Object::list(found) }))
    }

    /// Returns `None` if only Python can tell.
    fn selects(&self, grains: &Value, matcher: &Matcher<'_>, target: &Value) -> Option<bool> {
        let config = self.renderer.config;
        self.renderer.budget.step().ok()?;
        if target.as_str().is_none() && matcher.kind != "list" {
            return None;
        }
        let options =
            ParseOptions { delimiter: matcher.delimiter, ..ParseOptions::new(&config.nodegroups) };
        let target = Target::parse(matcher.kind, target, options).ok()?;

        let own_id =
            grains.field("id").as_str().filter(|_| config.saltern.salt_version == Series::V3006);
        let id = matcher.id.filter(|id| !id.is_empty()).or(own_id);
        let subject = Subject { grains, id, lacked_id: Cell::new(false) };
        let is_selected = target.matches(&subject);
        (!subject.lacked_id.get()).then_some(is_selected)
    }
}

impl<'a> Matcher<'a> {
    /// Returns the matcher that a `tgt_type` names, if it takes this `minion_id` or there is none.
    fn named(kind: &'a str, id: &'a str) -> Option<Self> {
        let takes_id = matches!(kind, "compound" | "glob" | "pcre");
        let is_on_data = matches!(kind, "grain" | "grain_pcre" | "ipcidr");
        (takes_id || (is_on_data && id.is_empty())).then_some(Self {
            kind,
            id: Some(id),
            delimiter: ":",
        })
    }
}
