// Routes the `fetch` calls of clients that read no base URL variable, such as @ai-sdk/google, to the proxy.
//
// NODE_OPTIONS preloads this file in each Node.js process of the agent. MAST_FETCH_REDIRECTS maps a URL
// prefix to the prefix that replaces it.

const redirects = Object.entries(JSON.parse(process.env.MAST_FETCH_REDIRECTS || "{}"));
const originalFetch = globalThis.fetch;

if (originalFetch) {
  globalThis.fetch = function fetch(input, options) {
    const url = typeof input?.url === "string" ? input.url : String(input);
    const redirect = redirects.find(([prefix]) => url.startsWith(prefix));
    if (!redirect) return originalFetch(input, options);
    const proxyUrl = redirect[1] + url.slice(redirect[0].length);
    return originalFetch(input.url ? new Request(proxyUrl, input) : proxyUrl, options);
  };
}
