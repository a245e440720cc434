// Checks recorded requests and answers against the OpenAPI document, and that none of its
// operations went unasked.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";

import Ajv from "ajv/dist/2020.js";

const { document, exchanges } = JSON.parse(readFileSync(process.argv[2], "utf8"));
const ajv = new Ajv({ strict: false, validateFormats: false });

function check({ content }, value, where) {
  const schema = { ...content["application/json"].schema, components: document.components };
  assert.ok(ajv.validate(schema, value), `${where}: ${ajv.errorsText()}`);
}

for (const [template, operations] of Object.entries(document.paths)) {
  const pattern = new RegExp(`^${template.replace(/\{\w+\}/, "[^/?]+")}(\\?|$)`);
  for (const [method, operation] of Object.entries(operations)) {
    const isIt = ({ path, body }) => pattern.test(path) && method === (body ? "post" : "get");
    const own = exchanges.filter(isIt);
    const isStream = template === "/v1/events";
    assert.ok(isStream || own.some(({ status }) => status === 200), `no ${method} ${template}`);

    for (const { path, body, status, answer } of own) {
      if (body) check(operation.requestBody, body, path);
      for (const name of new URLSearchParams(path.split("?")[1]).keys()) {
        assert.ok(
          operation.parameters.some((it) => it.name === name),
          `${path}: no ${name}`,
        );
      }
      check(operation.responses[status] ?? operation.responses.default, answer, path);
    }
  }
}
