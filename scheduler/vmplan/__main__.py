from vmplan.console.main import main

main()
