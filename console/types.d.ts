// The API's types are generated from its OpenAPI document, so the type checker holds the console
// to what the master really sends. `.ci/run` shows how.

type Api = import("../target/console/api.js").components["schemas"];
type Paths = import("../target/console/api.js").paths;

type Answer<Operation> = Operation extends {
  responses: { 200: { content: { "application/json": infer Body } } };
}
  ? Body
  : never;

type Child = Node | string | number | false | null | undefined | Child[];
type Values = Record<string, string | number | boolean | null | undefined>;
type Tone = "good" | "busy" | "warn" | "bad" | "idle";

/** What a view is given each time that it is drawn. */
interface Page {
  /** The second part of the address, such as a member's id. */
  name: string;
  query: Record<string, string>;
  session: Api["SignedIn"];
  /** Whether the session has this role, or a higher one. */
  may(role: Api["Role"]): boolean;
  /** Returns the value that is kept under this key for as long as the address stays. */
  keep<T>(key: string, make: () => T): T;
  /** This is aborted when the address changes. */
  signal: AbortSignal;
  refresh(): void;
}

type View = (page: Page) => Child | Promise<Child>;
