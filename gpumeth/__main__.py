from gpumeth.cli.main import main

main()
