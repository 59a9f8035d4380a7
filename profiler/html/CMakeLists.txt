# The scripts become one, in this order.
set(scripts text.js scene.js viewport.js plot.js curve.js colours.js map.js
  table.js breakdown.js details.js heading.js main.js)
set(assets ${CMAKE_CURRENT_BINARY_DIR}/page_assets.h)
add_custom_command(OUTPUT ${assets}
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${assets} "-DSCRIPTS=${scripts}" -P embed.cmake
  DEPENDS embed.cmake page.html page.css ${scripts}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  VERBATIM)

memplan_library(memplan_html . memplan_report)
target_sources(memplan_html PRIVATE ${assets})
target_include_directories(memplan_html SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
