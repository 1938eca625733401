#pragma once

#include <string_view>

namespace tandem {

/// DeepSeek-V3.2's prompt format, for which its makers ship no template. The tags and their spacing
/// are those that it was trained on; the sentences about tools are ours.
inline constexpr std::string_view kDeepSeekV32Template = R"jinja(
{%- set thinks = thinking | default(enable_thinking | default(false)) -%}
{%- set place = namespace(last_user=-1) -%}
{%- for message in messages -%}
  {%- if message.role == 'user' %}{% set place.last_user = loop.index0 %}{% endif -%}
{%- endfor -%}
{{- bos_token -}}
{%- for message in messages if message.role == 'system' -%}
  {{- ('' if loop.first else '\n\n') + message.content -}}
{%- endfor -%}
{%- if tools -%}
  {{- '\n\n## Tools\n\nTo call tools, end your reply with a block of this form, which has an '
      'invoke for each call:\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="$FUNCTION_NAME">\n'
      '<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE'
      '</｜DSML｜parameter>\n...\n</｜DSML｜invoke>\n</｜DSML｜function_calls>\n\n'
      'Write a string bare, with string="true", and any other value as JSON, with string="false". '
      'The results come back in a <function_results> block.\n\n'
      'These are the functions, each with the JSON Schema of its parameters:\n<functions>\n' -}}
  {%- for tool in tools %}{{ tool.function | default(tool) | tojson }}{{ '\n' }}{% endfor -%}
  {{- '</functions>\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {%- if message.role == 'user' -%}
    {{- '<｜User｜>' + message.content -}}
  {%- elif message.role == 'tool' -%}
    {{- '' if not loop.first and loop.previtem.role == 'tool' else '\n\n<function_results>' -}}
    {{- '\n<result>' + message.content + '</result>' -}}
    {{- '' if not loop.last and loop.nextitem.role == 'tool' else '\n</function_results>' -}}
  {%- elif message.role == 'assistant' -%}
    {{- '\n\n' if not loop.first and loop.previtem.role == 'tool' else '<｜Assistant｜>' -}}
    {%- if thinks and loop.index0 > place.last_user -%}
      {{- '<think>' + (message.reasoning_content or '') -}}
    {%- endif -%}
    {{- '</think>' + (message.content or '') -}}
    {%- if message.tool_calls -%}
      {{- '\n\n<｜DSML｜function_calls>\n' -}}
      {%- for call in message.tool_calls -%}
        {{- '<｜DSML｜invoke name="' + call.function.name + '">\n' -}}
        {%- for name, value in call.function.arguments | items -%}
          {{- '<｜DSML｜parameter name="' + name + '" string="' -}}
          {{- 'true">' + value if value is string else 'false">' + value | tojson -}}
          {{- '</｜DSML｜parameter>\n' -}}
        {%- endfor -%}
        {{- '</｜DSML｜invoke>\n' -}}
      {%- endfor -%}
      {{- '</｜DSML｜function_calls>' -}}
    {%- endif -%}
    {{- '<｜end▁of▁sentence｜>' -}}
  {%- elif message.role != 'system' -%}
    {{- raise_exception('a role must be system, user, assistant or tool') -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '\n\n' if messages[-1].role == 'tool' else '<｜Assistant｜>' -}}
  {{- '<think>' if thinks else '</think>' -}}
{%- endif -%}
)jinja";

}  // namespace tandem
