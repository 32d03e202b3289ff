// Lets the project's own Node.js import its TypeScript files, with the project's compiler if it has one.

import { existsSync, readFileSync, statSync } from "node:fs";
import module from "node:module";
import path from "node:path";
import { fileURLToPath, pathToFileURL } from "node:url";

const TYPESCRIPT_FILE = /\.[cm]?tsx?$/;
const SOURCE_SUFFIXES = ["", ".ts", ".tsx", ".js", "/index.ts", "/index.tsx", "/index.js"];
const JSONC_NOISE = /("(?:\\.|[^"\\])*")|\/\/.*|\/\*[^]*?\*\/|^\uFEFF/g;
const TRAILING_COMMA = /("(?:\\.|[^"\\])*")|,(?=\s*[}\]])/g;

/** Return the file that `require(name)` would load from `parentFile`, or undefined. */
function findPackageFile(parentFile, name) {
  try {
    return module.createRequire(parentFile).resolve(name);
  } catch {
    return undefined;
  }
}

/** Import the instance of the package `name` that `parentFile` uses: its CommonJS build only if that is loaded. */
export async function importFrom(parentFile, name) {
  const require = module.createRequire(parentFile);
  const commonJsFile = require.resolve(name);
  const moduleFile = commonJsFile.replace(/\.c?js$/, ".mjs");
  return require.cache[commonJsFile] || !existsSync(moduleFile) ? require(name) : import(pathToFileURL(moduleFile));
}

function findNearestFile(directory, name) {
  const file = path.join(directory, name);
  if (existsSync(file)) return file;
  return directory === path.dirname(directory) ? undefined : findNearestFile(path.dirname(directory), name);
}

/** Return the `compilerOptions` of `file` and of the files that it extends, with absolute directories. */
function readCompilerOptions(file) {
  const { compilerOptions = {}, extends: parents = [] } = JSON.parse(
    readFileSync(file, "utf8").replace(JSONC_NOISE, "$1").replace(TRAILING_COMMA, "$1").trim() || "{}",
  );
  if (compilerOptions.baseUrl) compilerOptions.baseUrl = path.resolve(path.dirname(file), compilerOptions.baseUrl);
  if (compilerOptions.paths) compilerOptions.pathsDirectory = path.dirname(file);
  const parentFiles = [parents].flat().flatMap((name) => findPackageFile(file, name) ?? []);
  return Object.assign({}, ...parentFiles.filter((name) => name.endsWith(".json")).map(readCompilerOptions), compilerOptions);
}

/** Return the paths that `specifier` may mean to TypeScript, before an extension is added. */
function listImportTargets(specifier, parentFile, { baseUrl, paths = {}, pathsDirectory }) {
  if (/^\.\.?(?:\/|$)/.test(specifier)) return [path.resolve(path.dirname(parentFile), specifier)];
  const targets = Object.entries(paths).flatMap(([pattern, replacements]) => {
    const [prefix, suffix] = pattern.split("*");
    const isMatch = suffix === undefined ? specifier === prefix : specifier.startsWith(prefix) && specifier.endsWith(suffix);
    const wildcard = specifier.slice(prefix.length, specifier.length - (suffix?.length ?? 0));
    return isMatch ? replacements.map((name) => path.resolve(baseUrl ?? pathsDirectory, name.replace("*", () => wildcard))) : [];
  });
  return baseUrl && !module.isBuiltin(specifier) ? [...targets, path.resolve(baseUrl, specifier)] : targets;
}

function getProjectFile(url) {
  return url?.startsWith("file:") && !url.includes("/node_modules/") ? fileURLToPath(url) : undefined;
}

function loadTypeScriptCompiler(entryFile) {
  const compilerFile = findPackageFile(entryFile, "typescript");
  const compiler = compilerFile && module.createRequire(entryFile)(compilerFile);
  return compiler?.transpileModule ? compiler : undefined;
}

/**
 * Register the hooks that `entryFile` needs, and return whether they compile TypeScript.
 *
 * Without the project's `tsx` or `typescript`, Node.js only strips types, which excludes syntax such as `enum`.
 */
export async function enableTypeScript(entryFile) {
  if (!TYPESCRIPT_FILE.test(entryFile)) return false;
  if (process.versions.bun || process.versions.deno || /\b(?:tsx|ts-node)\b/.test(process.execArgv.join())) return true;
  const configFile = findNearestFile(path.dirname(entryFile), "tsconfig.json");
  const tsxFile = findPackageFile(entryFile, "tsx");
  if (tsxFile) {
    if (configFile) process.env.TSX_TSCONFIG_PATH ??= configFile;
    await import(pathToFileURL(tsxFile));
    return true;
  }
  if (!module.registerHooks) return false;
  const options = configFile ? readCompilerOptions(configFile) : {};
  const compiler = loadTypeScriptCompiler(entryFile);
  module.registerHooks({
    resolve(specifier, context, nextResolve) {
      const parentFile = getProjectFile(context.parentURL);
      const file = (parentFile ? listImportTargets(specifier, parentFile, options) : [])
        // TypeScript imports `tools.ts` as `tools.js`, and prefers it to a stale compiled file.
        .flatMap((target) => [target.replace(/\.([cm]?)js(x?)$/, ".$1ts$2"), ...SOURCE_SUFFIXES.map((suffix) => target + suffix)])
        .find((candidate) => existsSync(candidate) && statSync(candidate).isFile());
      if (!file) return nextResolve(specifier, context);
      const isImport = [...context.conditions].includes("import");
      const resolved = nextResolve(isImport ? pathToFileURL(file).href : file, context);
      return isImport && file.endsWith(".json") ? { ...resolved, importAttributes: { type: "json" } } : resolved;
    },
    load(url, context, nextLoad) {
      const fileName = getProjectFile(url);
      if (!TYPESCRIPT_FILE.test(fileName ?? "") || fileName.endsWith(".cts")) return nextLoad(url, context);
      const source = readFileSync(fileName, "utf8");
      // A project that compiles to CommonJS still writes `import` and `export`.
      if (!/^\s*(?:import|export)\b/m.test(source)) return nextLoad(url, context);
      if (!compiler) return { format: "module-typescript", source, shortCircuit: true };
      const { experimentalDecorators, useDefineForClassFields } = options;
      const compilerOptions = { module: "esnext", target: "es2022", jsx: "react-jsx", experimentalDecorators, useDefineForClassFields };
      return { format: "module", source: compiler.transpileModule(source, { fileName, compilerOptions }).outputText, shortCircuit: true };
    },
  });
  return Boolean(compiler);
}
